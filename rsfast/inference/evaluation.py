"""Running a model over images of a dataset."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from rsfast.augment.augmenter import scaled
from rsfast.data.dataset import Dataset
from rsfast.data.loaders import Loader
from rsfast.data.order import evaluation_order
from rsfast.data.scaling import Scaling
from rsfast.inference.frozen import batch_size_for, freeze_for_scoring
from rsfast.inference.metrics import Evaluation, score
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import note, progress
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError


def plain_batches(loader: Loader, indices: np.ndarray, scaling: Scaling, batch_size: int) -> Iterator[Tensor]:
    """The images at `indices`, in order and not augmented. The last batch is padded to full size."""
    return (scaled(raw, scaling) for raw in loader.batches(evaluation_order(indices, batch_size)))


@torch.no_grad()
def logits_of(forward: Callable[[Tensor], Tensor], batches: Iterator[Tensor], images: int) -> Tensor:
    logits = []
    with progress("Scoring", images) as advance:
        for batch in batches:
            logits.append(forward(batch))
            advance(len(batch))
    return torch.cat(logits)[:images].cpu()


def frozen_logits(model: Classifier, loader: Loader, indices: np.ndarray, runtime: Runtime) -> Tensor:
    batch_size = batch_size_for(model, runtime, len(indices))
    frozen = freeze_for_scoring(model, runtime, batch_size, len(indices))
    return logits_of(frozen, plain_batches(loader, indices, model.card.scaling, batch_size), len(indices))


def evaluate_unseen(model: Classifier, data: Dataset, loader: Loader, runtime: Runtime) -> Evaluation:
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
    # A given split may leave images unused, such as kin of the training images. They are no test set.
    own_test = np.isin(data.hashes, card.tested) if data.content_hash == card.dataset_hash else True
    unseen = np.flatnonzero(~seen & own_test)
    labels = np.array([card.classes.index(name) for name in data.classes])[data.labels[unseen]]
    return score(frozen_logits(model, loader, unseen, runtime), labels, card.classes)
