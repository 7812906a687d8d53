"""Scoring a network that has learnt from every label, by training it again for each fold."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from rsfast.recipes.setup import Setup
from rsfast.runs.folder import CHECKPOINTS, LOGITS, LOGITS_NAME, Run
from rsfast.runs.record import Record


def fold_logits(setup: Setup, folder: Path, train: Callable[[Setup], Run]) -> Tensor:
    """The folds' runs lie among the checkpoints in `folder`: they resume like those, and go when those do."""

    def test_logits(fold: Setup) -> Tensor:
        run = train(replace(fold, runs=folder / CHECKPOINTS, tensorboard=False))
        return LOGITS.read(run.path / LOGITS_NAME)[0]["test"]

    return setup.cross_validated(test_logits)


def scores_of(other: Record) -> Record:
    return Record(
        other.test, other.per_class, other.confusion, folds=other.folds, cross_validated=other.cross_validated
    )
