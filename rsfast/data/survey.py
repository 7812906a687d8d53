"""Choosing a dataset's layout from what its images mostly are."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from rsfast.data.catalogue import Entry
from rsfast.data.parallel import try_each
from rsfast.data.sources.listing import Sample, name_problems
from rsfast.imagery.bands import ALPHA, band_key
from rsfast.imagery.fitting import Layout
from rsfast.imagery.limits import check_image_size
from rsfast.runtime.errors import RsfastError

DECISIVE_LEAD = 30  # in random order, a 45% minority gets this far ahead once in 400 datasets
MOST_VOTES = 1000


def choose_layout(
    samples: Sequence[Sample], size: int | None, bands: Sequence[str], entry: Entry | None
) -> Layout:
    """The commonest size, bands and value type, wherever the user and the catalogue leave them open."""
    size = size or (entry.size if entry else None)
    sizes: Counter[tuple[int, int]] = Counter()
    kinds: Counter[tuple[tuple[str, ...], str]] = Counter()
    problems = {}
    shuffled = random.Random(0).sample(samples, len(samples))
    for sample, image in zip(shuffled, try_each(lambda sample: sample.decode(), shuffled), strict=True):
        if isinstance(image, RsfastError):
            problems[sample.path] = image
            continue
        names = (
            entry.bands if entry and len(entry.bands) == len(image.bands) and not image.named else image.bands
        )
        # Transparency is no measurement, so it is kept only on request.
        if names[-1] == ALPHA and not {ALPHA, str(len(names))} & set(bands):
            names = names[:-1]
        kinds[names, image.values.dtype.name] += 1
        sizes[(size, size) if size else image.values.shape[:2]] += 1
        if min(_lead(sizes), _lead(kinds)) >= DECISIVE_LEAD or kinds.total() >= MOST_VOTES:
            break
    if not kinds:
        raise RsfastError(f"{name_problems(problems, len(samples))}\nCheck that this is the right source.")

    source_bands, dtype = kinds.most_common(1)[0][0]
    chosen = (
        source_bands
        if list(bands) in ([], ["all"])
        else tuple(_find_band(band, source_bands) for band in bands)
    )
    if len(set(chosen)) < len(chosen):
        raise RsfastError(f"--bands names a band twice ({', '.join(chosen)}). Give each once.")
    layout = Layout(sizes.most_common(1)[0][0], chosen, dtype, source_bands)
    check_image_size(*layout.size, len(chosen) * np.dtype(dtype).itemsize)
    return layout


def _lead(votes: Counter[Any]) -> int:
    first, second, *_ = [count for _, count in votes.most_common(2)] + [0]
    return first - second


def _find_band(wanted: str, bands: tuple[str, ...]) -> str:
    by_number = {str(number): band for number, band in enumerate(bands, 1)}
    by_name = {band_key(band): band for band in bands}
    if found := (by_number | by_name).get(band_key(wanted)):
        return found
    raise RsfastError(
        f"The images have no band '{wanted}'. Choose among {', '.join(bands)}, "
        f"by name or by number from 1 to {len(bands)}."
    )
