"""Loaders deliver stored bytes to a device, in the order that they are told."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch

from rsfast.data.dataset import Dataset
from rsfast.data.loaders.dali import DaliLoader
from rsfast.data.loaders.ffcv import FfcvLoader
from rsfast.data.loaders.native import open_native
from rsfast.kernels.raw_batch import RawBatch
from rsfast.runtime.errors import RsfastError


class Loader(Protocol):
    def batches(self, order: np.ndarray) -> Iterator[RawBatch]:
        """One batch for each row of `order`, valid until the next is asked for."""


def open_loader(data: Dataset, kind: str, device: torch.device) -> Loader:
    loaders: dict[str, Callable[[Dataset, torch.device], Loader]] = {
        "native": open_native,
        "ffcv": FfcvLoader,
        "dali": DaliLoader,
    }
    if kind not in loaders:
        raise RsfastError(f"There is no loader '{kind}'. Choose among {', '.join(loaders)}.")
    data.verify()
    return loaders[kind](data, device)
