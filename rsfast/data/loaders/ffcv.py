"""FFCV's own loader, following rsfast's order."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rsfast.data.dataset import Dataset
from rsfast.data.loaders.staging import Staging
from rsfast.data.parallel import cores
from rsfast.data.stores.beton import BetonStore
from rsfast.kernels.raw_batch import RawBatch
from rsfast.runtime.errors import RsfastError, require


def import_ffcv() -> Any:
    threads = torch.get_num_threads()
    try:
        return require("ffcv", "ffcv")
    finally:
        torch.set_num_threads(threads)  # importing FFCV leaves PyTorch with one


class FfcvLoader:
    def __init__(self, data: Dataset, device: torch.device) -> None:
        if not isinstance(data.store, BetonStore):
            raise RsfastError(
                f"FFCV cannot read {data.name}, which is in the {data.format} format. "
                "Use --loader native or dali, or convert it with --format ffcv."
            )
        self._data, self._device = data, device
        self._ffcv = import_ffcv()
        fields = self._ffcv.fields
        decoder = (
            fields.rgb_image.SimpleRGBImageDecoder
            if data.layout.is_picture
            else fields.ndarray.NDArrayDecoder
        )
        threads = torch.get_num_threads()
        warnings.filterwarnings("ignore", "Pytorch currently doesn't support uint16")  # it has since 2.3
        self._loader = self._ffcv.Loader(
            str(data.store.path),
            batch_size=1,
            num_workers=min(threads, cores()),
            os_cache=True,
            pipelines={"image": [decoder()], "label": None},
        )
        torch.set_num_threads(threads)

    def batches(self, order: np.ndarray) -> Iterator[RawBatch]:
        # FFCV's ToDevice refills a pinned buffer without waiting for its copy, which goes wrong once the
        # host runs several steps ahead of the GPU, as it does under graph replay.
        staging = None if self._device.type == "cpu" else Staging(self._data, order.shape[1], self._device)
        self._loader.batch_size = order.shape[1]
        epoch = self._ffcv.loader.epoch_iterator.EpochIterator(self._loader, order.ravel())
        try:
            for step, (images,) in enumerate(epoch):
                if staging is None:
                    yield RawBatch.of(torch.from_numpy(images))
                else:
                    staging.slot(step)[...] = images
                    yield staging.send(step)
        finally:
            epoch.close()
