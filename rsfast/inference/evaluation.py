"""Running a model over images of a dataset."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from rsfast.augment.augmenter import scaled
from rsfast.data.dataset import STORES, Dataset
from rsfast.data.loaders import Loader, open_loader
from rsfast.data.order import evaluation_order
from rsfast.data.views import fitted_dataset
from rsfast.imagery.units import Scaling
from rsfast.inference.engine import Engine, Forward
from rsfast.inference.precision import in_two_passes, precision_to_try
from rsfast.models.classifier import Classifier
from rsfast.models.metrics import Evaluation
from rsfast.runtime.console import note, progress
from rsfast.runtime.device import Precision, Runtime
from rsfast.runtime.errors import RsfastError


def plain_batches(loader: Loader, indices: np.ndarray, scaling: Scaling, batch_size: int) -> Iterator[Tensor]:
    """The images at `indices`, in order and not augmented. The last batch is padded to full size."""
    return (scaled(raw, scaling) for raw in loader.batches(evaluation_order(indices, batch_size)))


def frozen_logits(
    model: Classifier, loader: Loader, indices: np.ndarray, runtime: Runtime, tta: bool = False
) -> Tensor:
    engine, images = Engine(model, runtime), math.ceil(len(indices) / runtime.ranks.world_size)

    def logits_in(precision: Precision, chosen: np.ndarray) -> Tensor:
        return _logits(engine.route(images, precision, tta), engine, loader, chosen)

    half = precision_to_try(runtime, images)
    return in_two_passes(logits_in, half, indices) if half else logits_in("fp32", indices)


def live_logits(model: Classifier, loader: Loader, indices: np.ndarray, runtime: Runtime) -> Tensor:
    """Through a model that is still learning: freezing it anew would take longer than it saves."""
    with runtime.for_stock_layers(model).autocast():
        return _logits(model.eval(), Engine(model, runtime), loader, indices)


def _logits(forward: Forward, engine: Engine, loader: Loader, indices: np.ndarray) -> Tensor:
    with progress("Scoring", len(indices)) as advance:
        return outputs_of(forward, engine, loader, indices, advance)


@torch.no_grad()
def outputs_of(
    forward: Forward, engine: Engine, loader: Loader, indices: np.ndarray, advance: Callable[[int], None]
) -> Tensor:
    """Each image goes through one rank, and all ranks receive all the outputs."""
    ranks = engine.runtime.ranks
    own = np.array_split(indices, ranks.world_size)[ranks.rank]
    outputs = []
    if len(own):
        for batch in plain_batches(loader, own, engine.model.card.scaling, min(len(own), engine.batch_size)):
            outputs.append(forward(batch))
            advance(len(batch) * ranks.world_size)
        outputs = [torch.cat(outputs)[: len(own)].cpu()]
    return torch.cat([each for of_rank in ranks.all_gather_objects(outputs) for each in of_rank])


def evaluate_unseen(
    model: Classifier, data: Dataset, loader_kind: str, runtime: Runtime, tta: bool, as_own: bool
) -> Evaluation:
    """Score `model` on the images of `data` that it neither trained nor validated on."""
    card = model.card
    data.require_labels()
    data = fitted_dataset(data, card.layout)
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
    loader = open_loader(data, loader_kind if data.format in STORES else "native", runtime.device)
    return card.task.evaluate(frozen_logits(model, loader, unseen, runtime, tta), labels)
