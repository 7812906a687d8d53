"""The native loader: pixels stay where they lie if they can, and are streamed if they cannot."""

import math
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch

from rsfast.data.dataset import Dataset
from rsfast.data.loaders.staging import SLOTS, Staging
from rsfast.data.parallel import cores
from rsfast.data.stores.beton import BetonStore
from rsfast.kernels.raw_batch import RawBatch
from rsfast.runtime.memory import free_bytes

RESIDENT_SHARE = 0.25  # of the GPU's free memory; the rest is for the models
UPLOAD_BYTES = 32 << 20
STEPS_AHEAD = SLOTS - 2
MOST_READERS = 8


def open_native(data: Dataset, device: torch.device) -> "ResidentLoader | StreamingLoader":
    if device.type == "cpu" and isinstance(data.store, BetonStore):
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors; nothing writes here
            buffer = torch.from_numpy(data.store.buffer)
        return ResidentLoader(buffer, data.store.offsets, data.shape)
    streaming = StreamingLoader(data, device)
    size = len(data) * data.layout.image_bytes
    if device.type != "cpu" and size < RESIDENT_SHARE * free_bytes(device):
        return streaming.make_resident()
    return streaming


class ResidentLoader:
    """A batch is only offsets, into the memory map or into the dataset's copy on the GPU."""

    def __init__(self, buffer: torch.Tensor, offsets: np.ndarray, shape: tuple[int, int, int]) -> None:
        self._buffer, self._offsets, self._shape = buffer, offsets, shape

    def batches(self, order: np.ndarray) -> Iterator[RawBatch]:
        offsets = torch.from_numpy(self._offsets[order])
        if self._buffer.is_cuda:
            offsets = offsets.pin_memory()
        offsets = offsets.to(self._buffer.device, non_blocking=self._buffer.is_cuda)
        return (RawBatch(self._buffer, row, self._shape) for row in offsets)


class StreamingLoader:
    """Threads read or decode the next batches while the device works on this one."""

    def __init__(self, data: Dataset, device: torch.device) -> None:
        self._data, self._device = data, device

    def batches(self, order: np.ndarray) -> Iterator[RawBatch]:
        staging = Staging(self._data, order.shape[1], self._device)
        readers = min(cores(), MOST_READERS)
        with ThreadPoolExecutor(readers) as pool:

            def start(step: int) -> list[Future[None]]:
                shares = (np.array_split(each, readers) for each in (order[step], staging.slot(step)))
                return [pool.submit(self._fill, *share) for share in zip(*shares, strict=True)]

            starts = map(start, range(len(order)))
            started = deque(islice(starts, STEPS_AHEAD))
            for step in range(len(order)):
                started.extend(islice(starts, 1))
                for share in started.popleft():
                    share.result()
                yield staging.send(step)

    def make_resident(self) -> ResidentLoader:
        """Stream the whole dataset to the device once."""
        count, values = len(self._data), math.prod(self._data.shape)
        steps = min(count, math.ceil(count * self._data.layout.image_bytes / UPLOAD_BYTES))
        order = np.resize(np.arange(count), (steps, math.ceil(count / steps)))
        resident = torch.empty(
            order.size * values, dtype=getattr(torch, self._data.dtype), device=self._device
        )
        for part, batch in zip(resident.view(steps, -1), self.batches(order), strict=True):
            part.copy_(batch.buffer)
        return ResidentLoader(resident, np.arange(count) * values, self._data.shape)

    def _fill(self, indices: np.ndarray, images: np.ndarray) -> None:
        for index, image in zip(indices, images, strict=True):
            image[...] = self._data.store.read(index)
