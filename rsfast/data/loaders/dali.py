"""DALI, following rsfast's order. It decodes shards, on the GPU if there is one; raw pixels it only moves."""

import ctypes
from collections.abc import Iterator

import numpy as np
import torch

from rsfast.data.dataset import Dataset
from rsfast.data.parallel import cores
from rsfast.data.stores.shards import ShardStore
from rsfast.kernels.raw_batch import RawBatch
from rsfast.runtime.errors import require


class DaliLoader:
    def __init__(self, data: Dataset, device: torch.device) -> None:
        require("nvidia.dali", "dali")
        self._data, self._device = data, device
        self._idle: dict[int, _Pipeline] = {}  # by batch size

    def batches(self, order: np.ndarray) -> Iterator[RawBatch]:
        batch_size = order.shape[1]
        pipeline = self._idle.pop(batch_size, None) or _Pipeline(self._data, batch_size, self._device)
        yield from pipeline.run(order)
        self._idle[batch_size] = pipeline  # not one left halfway, whose queue still holds batches


class _Pipeline:
    def __init__(self, data: Dataset, batch_size: int, device: torch.device) -> None:
        from nvidia.dali import Pipeline, fn

        self._data, self._device = data, device
        self._rows: Iterator[np.ndarray] = iter(())
        on_gpu = device.type == "cuda"
        gpu = (torch.cuda.current_device() if device.index is None else device.index) if on_gpu else None
        store = data.store
        read = store.payload if isinstance(store, ShardStore) else store.read

        with Pipeline(batch_size, cores(), gpu) as self._pipeline:
            # DALI's own readers cannot be told an order.
            images = fn.external_source(lambda: list(map(read, next(self._rows))))
            if isinstance(store, ShardStore) and data.layout.is_picture:
                # Fancy upsampling is what libjpeg does, and so what `predict` sees.
                images = fn.decoders.image(
                    images, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True
                )
            elif isinstance(store, ShardStore):
                images = fn.decoders.numpy(images)
            self._pipeline.set_outputs(images.gpu() if on_gpu else images)
        self._pipeline.build()

    def run(self, order: np.ndarray) -> Iterator[RawBatch]:
        self._rows = iter(order)
        shape, dtype = (order.shape[1], *self._data.shape), getattr(torch, self._data.dtype)
        while True:
            try:
                (images,) = self._pipeline.run()
            except StopIteration:
                self._pipeline.reset()
                return
            pixels = torch.empty(shape, dtype=dtype, device=self._device)
            if pixels.is_cuda:
                stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
                images.copy_to_external(ctypes.c_void_p(pixels.data_ptr()), stream, non_blocking=True)
            else:
                images.copy_to_external(ctypes.c_void_p(pixels.data_ptr()))
            yield RawBatch.of(pixels)
