"""Choosing a dataset's layout from what its images mostly are."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from rsfast.data.catalogue import Entry
from rsfast.data.parallel import try_each
from rsfast.data.sources.listing import Sample, name_problems
from rsfast.imagery.bands import ALPHA, band_key
from rsfast.imagery.fitting import Layout, fit
from rsfast.imagery.image import Image, lowest_value, thinned
from rsfast.imagery.limits import check_image_size
from rsfast.imagery.units import Scaling, Units
from rsfast.runtime.errors import RsfastError

DECISIVE_LEAD = 30  # in random order, a 45% minority gets this far ahead once in 400 datasets
MOST_VOTES, MOST_NAMED = 1000, 20

Kind = tuple[tuple[str, ...], str, Units]  # bands, value type and units


def choose_layout(
    samples: Sequence[Sample], size: int | None, bands: Sequence[str], entry: Entry | None
) -> Layout:
    """The commonest size, bands and value type, wherever the user and the catalogue leave them open."""
    size = size or (entry.size if entry else None)
    sizes: Counter[tuple[int, int]] = Counter()
    kinds: Counter[Kind] = Counter()
    examples: dict[Kind, list[Image]] = defaultdict(list)
    problems = {}
    shuffled = random.Random(0).sample(samples, len(samples))
    for sample, image in zip(shuffled, try_each(lambda sample: sample.decode(), shuffled), strict=True):
        if isinstance(image, RsfastError):
            problems[sample.path] = image
            if len(problems) >= MOST_VOTES and not kinds:
                break
            continue
        names = (
            entry.bands if entry and len(entry.bands) == len(image.bands) and not image.named else image.bands
        )
        # Transparency is no measurement, so it is kept only on request.
        if names[-1] == ALPHA and not {ALPHA, str(len(names))} & set(bands):
            names = names[:-1]
        kind = names, image.values.dtype.name, (image.units or Units()).of_bands(range(len(names)))
        kinds[kind] += 1
        few = thinned(image.values).copy(), None if image.mask is None else thinned(image.mask).copy()
        examples[kind].append(image._replace(values=few[0], mask=few[1], jpeg=None, original=None))
        sizes[(size, size) if size else image.values.shape[:2]] += 1
        if min(_lead(sizes), _lead(kinds)) >= DECISIVE_LEAD or kinds.total() >= MOST_VOTES:
            break
    if not kinds:
        first = name_problems(dict(islice(problems.items(), MOST_NAMED)), len(samples), len(problems))
        raise RsfastError(f"{first}\nCheck that this is the right source.")

    source_bands, dtype, units = kind = kinds.most_common(1)[0][0]
    chosen = (
        source_bands
        if list(bands) in ([], ["all"])
        else tuple(_find_band(band, source_bands) for band in bands)
    )
    if len(set(chosen)) < len(chosen):
        raise RsfastError(f"--bands names a band twice ({', '.join(chosen)}). Give each once.")
    marks = Counter(each.nodata for each in examples[kind] if each.nodata is not None)
    gap = marks.most_common(1)[0][0] if marks else lowest_value(dtype)
    units = units.of_bands([source_bands.index(band) for band in chosen])
    layout = Layout(sizes.most_common(1)[0][0], chosen, dtype, source_bands, gap, units=units)
    check_image_size(*layout.size, len(chosen) * np.dtype(dtype).itemsize)
    return replace(layout, scaling=_range_of(examples[kind], layout))


def _range_of(examples: list[Image], layout: Layout) -> Scaling:
    """A rough one, by which an image of another value type or other units is judged."""
    bands = []
    for image in examples if layout.dtype != "uint8" else ():
        with suppress(RsfastError):  # the conversion names such an image
            values, has_data, _ = fit(image, replace(layout, size=image.values.shape[:2]))
            bands.append(values[has_data])
    if not sum(map(len, bands)):
        return Scaling.eight_bit(len(layout.bands))
    low, high = np.percentile(np.nan_to_num(np.concatenate(bands)), (1, 99), axis=0).tolist()
    return Scaling(tuple(low), tuple(high))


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
