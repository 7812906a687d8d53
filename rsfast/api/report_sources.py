"""Finding what a run rests on: its dataset, teacher and members. Any may be gone, or have changed."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsfast.data.combined import CombinedDataset
from rsfast.data.dataset import Dataset, open_dataset
from rsfast.inference.metrics import score
from rsfast.models.classifier import Classifier, combine
from rsfast.recipes.runs import METRICS, SPLIT, Run, file_digest
from rsfast.recipes.scoring import LOGITS, LOGITS_NAME
from rsfast.reporting.inspection import HeldOut
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import home, read_json


class MissingError(Exception):
    """Its message goes on the page, so it names no path."""


def find_teacher(run: Run) -> Run:
    """Where it was, or beside the student if both have moved; and only the very model that taught."""
    recorded = Path(run.metrics["teacher"]["run"])
    found = [each for folder in (recorded, run.path.parent / recorded.name) if (each := _finished(folder))]
    for teacher in found:
        if run.settings()["teacher"] == f"file:{file_digest(teacher.model)}":
            return teacher
    raise MissingError(f"The teacher ({recorded.name}) {'has changed' if found else 'is gone'}")


def find_member(run: Run, report: dict[str, Any]) -> Run | None:
    """An ensemble keeps no path to a member's run, but no other run has its scores and training time."""
    for runs in dict.fromkeys([run.path.parent, home() / "runs"]):
        for path in runs.glob(f"train-*/{METRICS}"):
            found = _finished(path.parent)
            if found and all(found.metrics.get(key) == report[key] for key in ("test", "training_seconds")):
                return found
    return None


def find_test_images(run: Run, model: Classifier, device: torch.device) -> HeldOut:
    card = model.card
    if model.lineage and "earlier_version" in run.metrics:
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
    confusion = score(logits, held_out.labels, model.card.classes)["confusion"]
    return logits if confusion == run.metrics["confusion"] else None


def _dataset(run: Run, reference: str) -> Dataset:
    """In the present home folder, or else in the one that holds the run."""
    name = Path(reference).name
    for place in reference, run.path.parent.parent / "datasets" / name:
        with suppress(RsfastError):
            return open_dataset(place)
    raise MissingError(f"The dataset '{name}' is gone or damaged")


def _finished(folder: Path) -> Run | None:
    try:
        return Run.find(folder)
    except (OSError, ValueError):  # another run's damage must not stop this one's report
        return None
