"""The fast chain, for the user's own training loop."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rsfast.api.arguments import Data
from rsfast.augment.augmenter import scaled
from rsfast.augment.chain import CHAINS, Chain
from rsfast.data.dataset import Dataset, open_dataset
from rsfast.data.order import evaluation_order
from rsfast.data.sources.listing import PARTS
from rsfast.recipes.study import Study
from rsfast.runtime.device import Runtime, choose_runtime
from rsfast.runtime.errors import RsfastError
from rsfast.training.feed import Feed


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
    study = _study(open_dataset(data), choose_runtime(device), train_ratio, split_seed, loader)
    if split != "train":
        return _in_order(study, getattr(study.split, split), batch_size)
    feed = Feed(
        study.data,
        study.loader,
        study.split.train,
        study.scaling,
        chain,
        batch_size,
        (seed, 0),
        study.runtime.device,
    )
    return map(feed.batch, feed.draws(epoch))


def _in_order(study: Study, indices: np.ndarray, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    labels = torch.from_numpy(study.data.labels[indices]).to(study.runtime.device)
    raws = study.loader.batches(evaluation_order(indices, batch_size))
    for raw, some_labels in zip(raws, labels.split(batch_size), strict=True):
        targets = functional.one_hot(some_labels, len(study.data.classes)).float()
        yield scaled(raw, study.scaling)[: len(targets)], targets


_last_study: dict[tuple[object, ...], Study] = {}


def _study(data: Dataset, runtime: Runtime, train_ratio: float | None, split_seed: int, loader: str) -> Study:
    """Users call `batches` every epoch, and must not pay again for the split or the upload to the GPU."""
    key = data.path, data.content_hash, runtime, train_ratio, split_seed, loader
    if key not in _last_study:
        _last_study.clear()
        _last_study[key] = Study(data, runtime, train_ratio, split_seed, loader_kind=loader)
    return _last_study[key]
