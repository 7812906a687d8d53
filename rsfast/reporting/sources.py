"""A run's test images and their logits, if they are still there and unchanged."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rsfast.data.dataset import Dataset, open_dataset
from rsfast.data.views import CombinedDataset
from rsfast.models.classifier import Classifier, combine
from rsfast.reporting.inspection import HeldOut
from rsfast.runs.finding import MissingError
from rsfast.runs.folder import LOGITS, LOGITS_NAME, SPLIT, Run
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import read_json


def find_test_images(run: Run, model: Classifier, device: torch.device) -> HeldOut:
    card = model.card
    if run.record.folds:
        raise MissingError("This model has learnt from every labelled image")
    if model.lineage and run.record.earlier_version:
        data: Dataset = CombinedDataset(
            [_dataset(run, each) for each in model.lineage.datasets], card.classes
        )
    else:
        data = _dataset(run, card.dataset)
    if data.content_hash != card.dataset_hash:
        raise MissingError(f"The dataset '{data.name}' has changed since this run")
    index_of = {path: index for index, path in enumerate(data.paths)}
    tested = read_json(run.path / SPLIT)["test"]
    if not index_of.keys() >= set(tested):
        raise MissingError(f"The files of the dataset '{data.name}' have been renamed since this run")
    return HeldOut(data, np.array([index_of[path] for path in tested]), card, device)


def stored_logits(
    run: Run, model: Classifier, members: Sequence[Run | None], held_out: HeldOut
) -> Tensor | None:
    """Of all test images, the run's own or mixed from its members', if they give the run's very scores."""
    sources = [run] if (run.path / LOGITS_NAME).exists() else [each for each in members if each]
    try:
        kept = [LOGITS.read(each.path / LOGITS_NAME)[0]["test"] for each in sources]
    except RsfastError:
        return None
    if len(kept) != len(model.networks) or any(len(each) != len(held_out.indices) for each in kept):
        return None
    logits = combine(kept, model.weights, model.mix)
    confusion = model.card.task.evaluate(logits, held_out.labels)["confusion"]
    return logits if confusion == run.record.confusion else None


def _dataset(run: Run, reference: str) -> Dataset:
    """In the present home folder, or else in the one that holds the run."""
    name = Path(reference).name
    for place in reference, run.path.parent.parent / "datasets" / name:
        with suppress(RsfastError):
            return open_dataset(place)
    raise MissingError(f"The dataset '{name}' is gone or damaged")
