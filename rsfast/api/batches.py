"""The fast chain, for the user's own training loop."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rsfast.api.arguments import Data
from rsfast.augment.augmenter import scaled
from rsfast.augment.chain import CHAINS, Chain
from rsfast.data.dataset import Dataset, open_dataset
from rsfast.data.order import evaluation_order
from rsfast.data.sources.listing import PARTS
from rsfast.recipes.setup import Setup
from rsfast.runtime.device import Runtime, choose_runtime
from rsfast.runtime.errors import RsfastError


def batches(
    data: Data = None,
    split: str = "train",
    batch_size: int = 64,
    augment: str | Chain | None = "slt",
    seed: int = 0,
    epoch: int = 0,
    *,
    train_ratio: float | None = None,
    split_seed: int = 0,
    loader: str = "native",
    device: str | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """One epoch of (NCHW images in 0..1, soft targets), on the device and safe to keep.

    The split is the one that the training commands use. "train" is shuffled and augmented, in batches of
    one size. The others come in order, each image once, and are never augmented.
    """
    if split not in PARTS:
        raise RsfastError(f"Unknown split '{split}'. Choose from {', '.join(PARTS)}.")
    if batch_size < 1 or epoch < 0:
        raise RsfastError("batch_size must be 1 or more, and epoch 0 or more.")
    chain = augment if isinstance(augment, Chain) else CHAINS.get(augment or "none")
    if chain is None:
        raise RsfastError(f"Unknown chain '{augment}'. Choose from {', '.join(CHAINS)}, or give a Chain.")
    setup = _setup(open_dataset(data), choose_runtime(device), train_ratio, split_seed, loader)
    if split != "train":
        return _in_order(setup, getattr(setup.split, split), batch_size)
    sampler = setup.sampler(chain, batch_size, (seed, 0))
    return map(sampler.augmented, sampler.batches(epoch))


def _in_order(setup: Setup, indices: np.ndarray, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    labels = torch.from_numpy(setup.data.labels[indices]).to(setup.runtime.device)
    raws = setup.loader.batches(evaluation_order(indices, batch_size))
    for raw, some_labels in zip(raws, labels.split(batch_size), strict=True):
        yield scaled(raw, setup.scaling)[: len(some_labels)], setup.task.targets(some_labels)


_last_setup: dict[tuple[object, ...], Setup] = {}


def _setup(data: Dataset, runtime: Runtime, train_ratio: float | None, split_seed: int, loader: str) -> Setup:
    """Users call `batches` every epoch, and must not pay again for the split or the upload to the GPU."""
    key = data.path, data.content_hash, runtime, train_ratio, split_seed, loader
    if key not in _last_setup:
        _last_setup.clear()
        _last_setup[key] = Setup(data, runtime, train_ratio, split_seed, loader_kind=loader)
    return _last_setup[key]
