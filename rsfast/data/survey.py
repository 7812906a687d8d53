"""Choosing a dataset's layout from what its images mostly are."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rsfast.data.decoding import ALPHA
from rsfast.data.layout import Layout
from rsfast.data.limits import check_image_size
from rsfast.data.parallel import try_each
from rsfast.data.sources.listing import Sample
from rsfast.runtime.errors import RsfastError

DECISIVE_LEAD = 30  # in random order, a 45% minority gets this far ahead once in 400 datasets
MOST_VOTES = 1000


def choose_layout(
    samples: Sequence[Sample], size: int | None, bands: Sequence[str], known_bands: tuple[str, ...] = ()
) -> Layout | None:
    """None if no image can be read. `known_bands` names the bands of files that do not name their own."""
    sizes: Counter[tuple[int, int]] = Counter()
    kinds: Counter[tuple[tuple[str, ...], str]] = Counter()
    for image in try_each(lambda sample: sample.decode(), random.Random(0).sample(samples, len(samples))):
        if isinstance(image, RsfastError):
            continue
        names = known_bands if len(known_bands) == len(image.bands) and not image.named else image.bands
        # Transparency is no measurement, so it is kept only on request.
        if names[-1] == ALPHA and not {ALPHA, str(len(names))} & set(bands):
            names = names[:-1]
        kinds[names, image.pixels.dtype.name] += 1
        sizes[(size, size) if size else image.pixels.shape[:2]] += 1
        if min(_lead(sizes), _lead(kinds)) >= DECISIVE_LEAD or kinds.total() >= MOST_VOTES:
            break
    if not kinds:
        return None

    source_bands, dtype = kinds.most_common(1)[0][0]
    chosen = tuple(_find_band(band, source_bands) for band in bands) or source_bands
    layout = Layout(sizes.most_common(1)[0][0], chosen, dtype, source_bands)
    check_image_size(*layout.size, layout.image_bytes // (layout.size[0] * layout.size[1]))
    return layout


def _lead(votes: Counter[Any]) -> int:
    first, second, *_ = [count for _, count in votes.most_common(2)] + [0]
    return first - second


def _find_band(wanted: str, bands: tuple[str, ...]) -> str:
    by_number = {str(number): band for number, band in enumerate(bands, 1)}
    by_name = {band.casefold(): band for band in bands}
    if found := (by_number | by_name).get(wanted.casefold()):
        return found
    raise RsfastError(
        f"The images have no band '{wanted}'. Choose among {', '.join(bands)}, "
        f"by name or by number from 1 to {len(bands)}."
    )
