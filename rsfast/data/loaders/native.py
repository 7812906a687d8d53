"""The native loader: pixels stay where they lie if they can, and are streamed if they cannot."""

import math
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from rsfast.data.dataset import Dataset
from rsfast.data.parallel import cores
from rsfast.data.raw import RawBatch
from rsfast.data.stores.beton import BetonStore

RESIDENT_SHARE = 0.5  # of the GPU's free memory; the rest is for the models
UPLOAD_BYTES = 32 << 20
SLOTS = 4  # one in use, one being copied, two being filled
MOST_FILLERS = 8


def open_native(data: Dataset, device: torch.device) -> "ResidentLoader | StreamingLoader":
    if device.type == "cpu" and isinstance(data.store, BetonStore):
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors; nothing writes here
            buffer = torch.from_numpy(data.store.buffer)
        return ResidentLoader(buffer, data.store.offsets, data.shape)
    streaming = StreamingLoader(data, device)
    size = len(data) * data.layout.image_bytes
    if device.type == "cuda" and size < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
        return streaming.make_resident()
    return streaming


class ResidentLoader:
    """A batch is only offsets, into the memory map or into the dataset's copy on the GPU."""

    def __init__(self, buffer: torch.Tensor, offsets: np.ndarray, shape: tuple[int, int, int]) -> None:
        self._buffer, self._offsets, self._shape = buffer, offsets, shape

    def batches(self, order: np.ndarray) -> Iterator[RawBatch]:
        offsets = torch.from_numpy(self._offsets[order])
        if self._buffer.is_cuda:
            offsets = offsets.pin_memory().to(self._buffer.device, non_blocking=True)
        return (RawBatch(self._buffer, row, self._shape) for row in offsets)


class StreamingLoader:
    """Threads fill a ring of pinned slots, and a side stream copies each to its twin on the device.

    Only the calling thread touches CUDA, so the caller may capture a graph between two batches.
    """

    def __init__(self, data: Dataset, device: torch.device) -> None:
        self._data, self._device = data, device
        self._dtype: torch.dtype = getattr(torch, data.dtype)

    def batches(self, order: np.ndarray) -> Iterator[RawBatch]:
        steps, batch_size = order.shape
        backend = torch.get_device_module(self._device)
        shape = (SLOTS, batch_size, *self._data.shape)
        host = torch.empty(shape, dtype=self._dtype, pin_memory=self._device.type == "cuda")
        ring = torch.empty_like(host, device=self._device)
        whole = RawBatch.of(ring.flatten(0, 1))
        offsets = whole.offsets.view(SLOTS, batch_size)
        side = backend.Stream(self._device)
        copied, used = ([backend.Event() for _ in range(SLOTS)] for _ in range(2))
        side.wait_stream(backend.current_stream(self._device))  # the ring's memory may have just been freed
        fillers = min(cores(), MOST_FILLERS)
        filling: deque[list[Future[None]]] = deque()

        def start_filling(step: int) -> None:
            copied[step % SLOTS].synchronize()
            shares = (np.array_split(each, fillers) for each in (order[step], host[step % SLOTS].numpy()))
            filling.append([pool.submit(self._fill, *share) for share in zip(*shares, strict=True)])

        with ThreadPoolExecutor(fillers) as pool:
            ahead = SLOTS - 2
            for step in range(min(ahead, steps)):
                start_filling(step)
            for step in range(steps):
                slot = step % SLOTS
                if step + ahead < steps:
                    start_filling(step + ahead)
                for share in filling.popleft():
                    share.result()
                used[slot].wait(side)
                with backend.stream(side):
                    ring[slot].copy_(host[slot], non_blocking=True)
                copied[slot].record(side)
                copied[slot].wait(backend.current_stream(self._device))
                yield whole._replace(offsets=offsets[slot])
                used[slot].record(backend.current_stream(self._device))

    def make_resident(self) -> ResidentLoader:
        """Stream the whole dataset to the device once."""
        count, values = len(self._data), math.prod(self._data.shape)
        steps = min(count, math.ceil(count * self._data.layout.image_bytes / UPLOAD_BYTES))
        order = np.resize(np.arange(count), (steps, math.ceil(count / steps)))
        resident = torch.empty((*order.shape, *self._data.shape), dtype=self._dtype, device=self._device)
        for step, batch in enumerate(self.batches(order)):
            resident[step] = batch.buffer.view(SLOTS, *resident.shape[1:])[step % SLOTS]
        return ResidentLoader(resident.view(-1), np.arange(count) * values, self._data.shape)

    def _fill(self, indices: np.ndarray, images: np.ndarray) -> None:
        for index, image in zip(indices, images, strict=True):
            image[...] = self._data.store.read(index)
