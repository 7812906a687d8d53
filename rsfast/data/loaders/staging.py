"""Copying batches to a device while it works on earlier ones."""

import numpy as np
import torch

from rsfast.data.dataset import Dataset
from rsfast.kernels.raw_batch import RawBatch

SLOTS = 4  # one in use, one being copied, two being filled


class Staging:
    """A ring of pinned slots, each with a twin on the device that a side stream copies it to.

    Use it from one thread: a CUDA call from another could break a graph capture between two batches.
    """

    def __init__(self, data: Dataset, batch_size: int, device: torch.device) -> None:
        # Only CUDA has streams. The CPU's stand-ins for them do nothing.
        self._is_cuda = device.type == "cuda"
        self._device, self._backend = device, torch.get_device_module("cuda" if self._is_cuda else "cpu")
        shape, dtype = (SLOTS, batch_size, *data.shape), getattr(torch, data.dtype)
        self._host = torch.empty(shape, dtype=dtype, pin_memory=self._is_cuda)
        self._twins = torch.empty(shape, dtype=dtype, device=device) if device.type != "cpu" else self._host
        self._first = RawBatch.of(self._twins[0])
        self._side = self._backend.Stream(device)
        self._copied = [self._backend.Event() for _ in range(SLOTS)]
        self._used = [self._backend.Event() for _ in range(SLOTS)]
        # Queued work may still be reading the memory that the twins were just given.
        self._side.wait_stream(self._backend.current_stream(device))

    def slot(self, step: int) -> np.ndarray:
        """Where to put that step's NHWC pixels, once what was there has left."""
        self._copied[step % SLOTS].synchronize()
        return self._host[step % SLOTS].numpy()

    def send(self, step: int) -> RawBatch:
        """Steps go in order, each after all the work on the one before has been queued."""
        slot, main = step % SLOTS, self._backend.current_stream(self._device)
        self._used[slot - 1].record(main)
        self._used[slot].wait(self._side)
        with self._backend.stream(self._side):
            self._twins[slot].copy_(self._host[slot], non_blocking=self._is_cuda)
        self._copied[slot].record(self._side)
        self._copied[slot].wait(main)
        return self._first._replace(buffer=self._twins[slot].view(-1))
