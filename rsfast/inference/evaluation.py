"""Running a model over images of a dataset."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rsfast.augment.augmenter import scaled
from rsfast.data.dataset import Dataset
from rsfast.data.loaders import Loader
from rsfast.data.order import evaluation_order
from rsfast.data.scaling import Scaling
from rsfast.inference.frozen import batch_size_for
from rsfast.inference.metrics import Evaluation, score
from rsfast.inference.precision import Scoring, trial_first
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import note, progress
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError

Forward = Callable[[Tensor], Tensor]


def plain_batches(loader: Loader, indices: np.ndarray, scaling: Scaling, batch_size: int) -> Iterator[Tensor]:
    """The images at `indices`, in order and not augmented. The last batch is padded to full size."""
    return (scaled(raw, scaling) for raw in loader.batches(evaluation_order(indices, batch_size)))


def frozen_logits(
    model: Classifier, loader: Loader, indices: np.ndarray, runtime: Runtime, tta: bool = False
) -> Tensor:
    return _logits(partial(Scoring("bf16", tta).freeze, model, runtime), model, loader, indices, runtime)


def live_logits(model: Classifier, loader: Loader, indices: np.ndarray, runtime: Runtime) -> Tensor:
    """Through a model that is still learning: freezing it anew would take longer than it saves."""
    with runtime.for_stock_layers(model).autocast():
        return _logits(lambda *_: model.eval(), model, loader, indices, runtime)


@torch.no_grad()
def _logits(
    prepare: Callable[[int, int], Forward],
    model: Classifier,
    loader: Loader,
    indices: np.ndarray,
    runtime: Runtime,
) -> Tensor:
    """Each image is scored by one rank, and all ranks receive all the logits."""
    own = np.array_split(indices, runtime.ranks.count)[runtime.ranks.own]
    logits = []
    if len(own):
        batch_size, order = batch_size_for(model, runtime, len(own)), trial_first(len(own))
        forward = prepare(batch_size, len(own))
        with progress("Scoring", len(own)) as advance:
            for batch in plain_batches(loader, own[order], model.card.scaling, batch_size):
                logits.append(forward(batch))
                advance(len(batch))
        logits = [torch.cat(logits).cpu()[order.argsort()]]
    return torch.cat([each for of_rank in runtime.ranks.collect(logits) for each in of_rank])


def evaluate_unseen(
    model: Classifier, data: Dataset, loader: Loader, runtime: Runtime, tta: bool = False
) -> Evaluation:
    """Score `model` on the images of `data` that it neither trained nor validated on."""
    card = model.card
    card.check_input(data)
    if unknown := [name for name in data.classes if name not in card.classes]:
        raise RsfastError(
            f"The model does not know these classes of '{data.name}': {', '.join(unknown)}. "
            f"Classes are matched by name, and it has: {', '.join(card.classes)}."
        )
    seen = np.isin(data.hashes, card.seen)
    if seen.all():
        raise RsfastError(f"The model has seen every image of '{data.name}'. Score it on other data.")
    if seen.any():
        note(f"Leaving out {seen.sum():,} images that the model trained or validated on.")
    unseen = np.flatnonzero(card.held_out(data))
    labels = np.array([card.classes.index(name) for name in data.classes])[data.labels[unseen]]
    return score(frozen_logits(model, loader, unseen, runtime, tta), labels, card.classes)
