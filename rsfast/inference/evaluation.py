"""Running a model over images of a dataset."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rsfast.augment.augmenter import scaled
from rsfast.data.dataset import Dataset
from rsfast.data.loaders import Loader
from rsfast.data.order import evaluation_order
from rsfast.imagery.units import Scaling
from rsfast.inference.frozen import Frozen, batch_size_for, freeze_for_scoring
from rsfast.inference.metrics import Evaluation, score
from rsfast.inference.precision import in_two_passes, precision_to_try
from rsfast.inference.turns import VIEWS, with_turns
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import note, progress
from rsfast.runtime.device import Precision, Runtime
from rsfast.runtime.errors import RsfastError


def plain_batches(loader: Loader, indices: np.ndarray, scaling: Scaling, batch_size: int) -> Iterator[Tensor]:
    """The images at `indices`, in order and not augmented. The last batch is padded to full size."""
    return (scaled(raw, scaling) for raw in loader.batches(evaluation_order(indices, batch_size)))


def frozen_logits(
    model: Classifier, loader: Loader, indices: np.ndarray, runtime: Runtime, tta: bool = False
) -> Tensor:
    images = math.ceil(len(indices) / runtime.ranks.count)
    batch_size = batch_size_for(model, runtime, images)

    @cache
    def frozen(precision: Precision) -> Frozen:
        once = freeze_for_scoring(model, runtime, batch_size, images * (VIEWS if tta else 1), precision)
        return with_turns(once) if tta else once

    def logits_in(precision: Precision, chosen: np.ndarray) -> Tensor:
        return _logits(frozen(precision), model, loader, chosen, batch_size, runtime)

    half = precision_to_try(runtime, images)
    return in_two_passes(logits_in, half, indices) if half else logits_in("fp32", indices)


def live_logits(model: Classifier, loader: Loader, indices: np.ndarray, runtime: Runtime) -> Tensor:
    """Through a model that is still learning: freezing it anew would take longer than it saves."""
    batch_size = batch_size_for(model, runtime, math.ceil(len(indices) / runtime.ranks.count))
    with runtime.for_stock_layers(model).autocast():
        return _logits(model.eval(), model, loader, indices, batch_size, runtime)


@torch.no_grad()
def _logits(
    forward: Callable[[Tensor], Tensor],
    model: Classifier,
    loader: Loader,
    indices: np.ndarray,
    batch_size: int,
    runtime: Runtime,
) -> Tensor:
    """Each image is scored by one rank, and all ranks receive all the logits."""
    own = np.array_split(indices, runtime.ranks.count)[runtime.ranks.own]
    logits = []
    if len(own):
        with progress("Scoring", len(own)) as advance:
            for batch in plain_batches(loader, own, model.card.scaling, batch_size):
                logits.append(forward(batch))
                advance(len(batch))
        logits = [torch.cat(logits)[: len(own)].cpu()]
    return torch.cat([each for of_rank in runtime.ranks.collect(logits) for each in of_rank])


def evaluate_unseen(
    model: Classifier, data: Dataset, loader: Loader, runtime: Runtime, tta: bool, as_own: bool
) -> Evaluation:
    """Score `model` on the images of `data` that it neither trained nor validated on."""
    card = model.card
    card.check_input(data)
    if unknown := [name for name in data.classes if name not in card.classes]:
        raise RsfastError(
            f"The model does not know these classes of '{data.name}': {', '.join(unknown)}. "
            f"Classes are matched by name, and it has: {', '.join(card.classes)}."
        )
    seen = card.has_seen(data)
    if seen.all():
        raise RsfastError(f"The model has seen every image of '{data.name}'. Score it on other data.")
    if seen.any():
        note(f"Leaving out {seen.sum():,} images that the model trained or validated on.")
    unseen = np.flatnonzero(card.held_out(data, as_own))
    labels = np.array([card.classes.index(name) for name in data.classes])[data.labels[unseen]]
    return score(frozen_logits(model, loader, unseen, runtime, tta), labels, card.classes)
