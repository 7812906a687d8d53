"""Several datasets read as one, without a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from rsfast.data.dataset import Dataset
from rsfast.imagery.ground import typical_metres


class CombinedDataset(Dataset):
    """Datasets of one layout, oldest first, under the name of the last.

    An image that comes again in a later one counts once, with its later label.
    """

    def __init__(self, datasets: Sequence[Dataset], first_classes: Sequence[str]) -> None:
        vars(self).update(vars(datasets[-1]))
        self.format = "combined"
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
        self.pixel_metres = typical_metres([data.pixel_metres for data, _ in places])
        self.paths = tuple(f"{data.name}:{data.paths[index]}" for data, index in places)
        self.content_hash = xxhash.xxh3_128_hexdigest(
            repr((self.classes, [each.content_hash for each in datasets])).encode()
        )
        self.store = _CombinedStore(places)  # type: ignore[assignment]
        self._arguments = datasets, first_classes

    def __reduce__(self) -> tuple[type[Dataset], tuple[Any, ...]]:
        return CombinedDataset, self._arguments


class _CombinedStore:
    def __init__(self, places: list[tuple[Dataset, int]]) -> None:
        self._places = places

    def read(self, index: int) -> np.ndarray:
        data, place = self._places[index]
        return data.store.read(place)
