"""Datasets seen another way, without a copy: several as one, or one in a model's bands and values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rsfast.data.dataset import Dataset
from rsfast.data.pool import Pool
from rsfast.imagery.bands import bands_by_name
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
    numbered_alike = data.source_bands == layout.source_bands or not any(map(str.isdigit, layout.bands))
    by_name = bands_by_name(layout.bands, data.bands, named=True)
    bands = tuple(data.bands[by_name[at]] if at in by_name else band for at, band in enumerate(layout.bands))
    has_other_gaps = layout.gap is not None and data.nodata not in (None, layout.gap)
    has_other_units = None not in (layout.units, data.units) and layout.units != data.units
    differs = (layout.bands, layout.dtype) != (data.bands, data.dtype) or has_other_gaps or has_other_units
    if not (differs and {*bands} <= {*data.bands} and numbered_alike):
        return data
    names, layout = layout.bands, replace(layout, size=data.layout.size, bands=bands, source_bands=data.bands)

    def read(index: int) -> np.ndarray:
        values = data.store.read(index)
        try:
            return fit(
                Image(values, data.bands, True, valid(values, data.nodata), units=data.units), layout
            ).values
        except RsfastError as error:
            raise RsfastError(f"'{data.name}' does not suit the model: {error}") from error

    shape = {"bands": names, "dtype": layout.dtype, "shape": layout.shape}
    return view_of(data, "fitted", store=_Store(read), units=layout.units, layout=layout, **shape)


def with_pool(data: Dataset, labelled: np.ndarray, pool: Pool | None, chosen: np.ndarray) -> Dataset:
    """`data`, with labels only at `labelled`, and then the chosen tiles of `pool`."""
    labels = np.full(len(data) + len(chosen), -1)
    labels[labelled] = data.labels[labelled]
    if pool is None:
        return view_of(data, data.format, labels=labels)

    def read(index: int) -> np.ndarray:
        return data.store.read(index) if index < len(data) else pool.pixels[chosen[index - len(data)]]

    return view_of(
        data,
        "pooled",
        store=_Store(read),
        labels=labels,
        hashes=np.append(data.hashes, pool.hashes[chosen]),
        stored_hashes=np.append(data.stored_hashes, pool.stored_hashes[chosen]),
    )


def view_of(data: Dataset, format: str, **changes: Any) -> Dataset:
    view = Dataset.__new__(Dataset)
    vars(view).update(vars(data), format=format, verify=data.verify, _checksums=None, **changes)
    return view


class _Store(NamedTuple):
    read: Callable[[int], np.ndarray]
