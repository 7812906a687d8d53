"""Datasets seen another way, without a copy: several as one, or one in a model's bands and values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rsfast.data.dataset import Dataset
from rsfast.imagery.bands import band_key
from rsfast.imagery.fitting import Layout, fit
from rsfast.imagery.ground import typical_metres
from rsfast.imagery.image import Image, valid
from rsfast.runtime.errors import RsfastError


class CombinedDataset(Dataset):
    """Datasets of one layout, oldest first, under the name of the last.

    An image that comes again in a later one counts once, with its later label.
    """

    def __init__(self, datasets: Sequence[Dataset], first_classes: Sequence[str]) -> None:
        vars(self).update(vars(datasets[-1]))
        self.format, self._checksums = "combined", None
        self.classes = tuple(
            dict.fromkeys([*first_classes, *(name for each in datasets for name in each.classes)])
        )
        places, labels, groups = [], [], []
        groups_so_far = 0
        for number, data in enumerate(datasets):
            later = np.concatenate([data.hashes[:0], *(each.hashes for each in datasets[number + 1 :])])
            kept = np.flatnonzero(~np.isin(data.hashes, later))
            places += [(data, index) for index in kept.tolist()]
            labels.append(np.array([self.classes.index(name) for name in data.classes])[data.labels[kept]])
            groups.append(np.where(data.groups < 0, -1, data.groups + groups_so_far)[kept])
            groups_so_far += int(data.groups.max()) + 1
        self.labels, self.groups = np.concatenate(labels), np.concatenate(groups)
        self.hashes = np.array([data.hashes[index] for data, index in places], np.uint64)
        self.stored_hashes = np.array([data.stored_hashes[index] for data, index in places], np.uint64)
        self.nodata = next((each.nodata for each in datasets if each.nodata is not None), None)
        self.parts = np.full(len(places), -1)
        self.blocks, self.neighbours = np.full(len(places), -1), np.empty((3, 0), np.int64)
        self.pixel_metres = typical_metres([data.pixel_metres for data, _ in places])
        self.paths = tuple(f"{data.name}:{data.paths[index]}" for data, index in places)
        self.content_hash = xxhash.xxh3_128_hexdigest(
            repr((self.classes, [each.content_hash for each in datasets])).encode()
        )
        self.store = _Store(lambda index: places[index][0].store.read(places[index][1]))  # type: ignore[assignment]
        self._arguments = datasets, first_classes

    def verify(self) -> None:
        for each in self._arguments[0]:
            each.verify()

    def __reduce__(self) -> tuple[type[Dataset], tuple[Any, ...]]:
        return CombinedDataset, self._arguments


def fitted_dataset(data: Dataset, layout: Layout) -> Dataset:
    """`data` as `predict` would fit its images, but for their size: resizing twice would blur them."""
    spelled = {band_key(band): band for band in data.bands}
    bands = tuple(spelled.get(band_key(band), "") for band in layout.bands)
    numbered_alike = data.source_bands == layout.source_bands or not any(map(str.isdigit, bands))
    has_other_gaps = layout.gap is not None and data.nodata not in (None, layout.gap)
    has_other_units = None not in (layout.units, data.units) and layout.units != data.units
    differs = (bands, layout.dtype) != (data.bands, data.dtype) or has_other_gaps or has_other_units
    if not (differs and all(bands) and numbered_alike):
        return data
    layout = replace(layout, size=data.layout.size, bands=bands, source_bands=data.bands)

    def read(index: int) -> np.ndarray:
        values = data.store.read(index)
        try:
            return fit(
                Image(values, data.bands, True, valid(values, data.nodata), units=data.units), layout
            ).values
        except RsfastError as error:
            raise RsfastError(f"'{data.name}' does not suit the model: {error}") from error

    view = Dataset.__new__(Dataset)
    vars(view).update(
        vars(data),
        format="fitted",
        units=layout.units,
        verify=data.verify,
        _checksums=None,
        store=_Store(read),
        layout=layout,
    )
    view.bands, view.dtype, view.shape = layout.bands, layout.dtype, layout.shape
    return view


class _Store(NamedTuple):
    read: Callable[[int], np.ndarray]
