"""Training batches as a pure function of the data and (seed, stage, epoch, step)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from rsfast.augment.augmenter import checked_augmenter
from rsfast.augment.chain import Chain
from rsfast.augment.parameters import draw, mixed_targets
from rsfast.data.dataset import Dataset
from rsfast.data.loaders import Loader
from rsfast.data.order import epoch_order
from rsfast.imagery.units import Scaling
from rsfast.inference.evaluation import plain_batches
from rsfast.inference.precision import trial_sample
from rsfast.kernels.raw_batch import RawBatch
from rsfast.models.tasks import Task


class Batch(NamedTuple):
    """All that differs between steps, as tensors on the device, so that one CUDA graph serves them all."""

    buffer: Tensor
    offsets: Tensor
    labels: Tensor
    table: Tensor


class Sampler:
    """Draws each epoch's order and augmentation beforehand, and makes the batches from those."""

    def __init__(
        self,
        data: Dataset,
        task: Task,
        loader: Loader,
        indices: np.ndarray,
        scaling: Scaling,
        chain: Chain,
        batch_size: int,
        key: tuple[int, int],
        device: torch.device,
        balanced: bool = False,
    ) -> None:
        self.task, self.key = task, key
        unlabelled, *counts = np.bincount(data.labels[indices] + 1, minlength=len(data.classes) + 1)
        self.class_counts, self.has_unlabelled = np.array(counts), bool(unlabelled)
        self._data, self._loader, self._indices = data, loader, indices
        self._scaling, self._chain, self._device = scaling, chain, device
        self._labels_to_balance = data.labels if balanced else None
        self._augmenter = checked_augmenter(chain, data.layout, scaling, device)
        self.steps, self.batch_size = epoch_order(indices, batch_size, key, 0).shape

    def batches(self, epoch: int) -> Iterator[Batch]:
        order, table = self._order_and_table(epoch)
        labels, tables = (
            torch.from_numpy(each).to(self._device) for each in (self._data.labels[order], table)
        )
        for step, raw in enumerate(self._loader.batches(order)):
            yield Batch(raw.buffer, raw.offsets, labels[step], tables[step])

    def augmented(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Augmented images and their soft targets. An image without a label has targets of zero."""
        images = self._augmenter(RawBatch(batch.buffer, batch.offsets, self._data.shape), batch.table)
        return images, mixed_targets(self.task.targets(batch.labels), batch.table)

    def mixed(self, rows: Tensor, epoch: int) -> Tensor:
        """`rows`, one for each image of the dataset, in an epoch's batches and mixed as their images are."""
        order, table = map(torch.from_numpy, self._order_and_table(epoch))
        return torch.stack(list(map(mixed_targets, rows[order], table)))

    def plain_sample(self, batch_size: int) -> Iterator[Tensor]:
        """Images from all over the training set, not augmented, but cut to the size of those that are."""
        height, width = self._chain.output_size(*self._data.shape[:2])
        for images in plain_batches(self._loader, trial_sample(self._indices), self._scaling, batch_size):
            yield images[..., :height, :width]

    def blank_batch(self) -> Tensor:
        """With the shape and the strides of a real one."""
        height, width, bands = self._data.shape
        size = self._chain.output_size(height, width)
        return torch.zeros(self.batch_size, *size, bands, device=self._device).permute(0, 3, 1, 2)

    def fingerprint(self, epoch: int) -> str:
        """A hash of all that the kernels read to make an epoch's images."""
        order, table = self._order_and_table(epoch)
        data = self._data
        rest = order.shape, data.shape, data.bands, self._chain.crop, self._scaling, self._augmenter.route
        return xxhash.xxh3_128_hexdigest(data.hashes[order].tobytes() + table.tobytes() + repr(rest).encode())

    def _order_and_table(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        order = epoch_order(self._indices, self.batch_size, self.key, epoch, self._labels_to_balance)
        return order, draw(self._chain, (*self.key, epoch), self.steps, self.batch_size, self._data.shape)
