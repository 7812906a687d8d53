"""Scoring a model on a setup's held-out images, while it trains and when it is done."""

from pathlib import Path

from torch import Tensor

from rsfast.inference.evaluation import frozen_logits, live_logits
from rsfast.models.classifier import Classifier
from rsfast.recipes.setup import Setup
from rsfast.training import checkpoint
from rsfast.training.calibration import calibrate

VALIDATIONS_PER_STAGE = 5


def held_out_logits(setup: Setup, model: Classifier) -> dict[str, Tensor]:
    """Kept beside each model, so that one pass serves every ensemble that it joins."""
    parts = {"validation": setup.split.validation, "test": setup.scored}
    return {
        name: frozen_logits(model, setup.loader, part, setup.runtime)
        for name, part in parts.items()
        if len(part)
    }


def calibrate_on_validation(setup: Setup, model: Classifier) -> None:
    if len(setup.split.validation):
        logits = live_logits(model, setup.loader, setup.split.validation, setup.runtime)
        calibrate(model.networks[0], setup.task, logits, setup.labels("validation"))


def validation_points(setup: Setup, model: Classifier, epochs: int, epoch: int) -> dict[str, float]:
    """Scores for the curves, after some of the epochs. Nothing is chosen by them."""
    if len(setup.split.validation) == 0 or (epochs - epoch) % max(1, epochs // VALIDATIONS_PER_STAGE):
        return {}
    return _live_scores(setup, model, "validation")


class BestEpoch:
    """Keeps the weights of the epoch that scores best on the test set, as the FST paper does."""

    def __init__(self, setup: Setup, model: Classifier, stage_checkpoint: Path) -> None:
        self._setup, self._model, self._path = setup, model, stage_checkpoint.with_stem("best")
        self._best_oa = setup.runtime.ranks.on_rank_zero(self._best_so_far, stage_checkpoint)

    def _best_so_far(self, stage_checkpoint: Path) -> float:
        if self._path.exists():
            return checkpoint.FORMAT.read(self._path)[1]["oa"]
        checkpoint.discard_checkpoint(stage_checkpoint)  # the best of its epochs would be unknown
        return -1.0

    def __call__(self, epoch: int) -> dict[str, float]:
        scores = _live_scores(self._setup, self._model, "test")
        if scores["test_oa"] > self._best_oa:
            self._best_oa = scores["test_oa"]
            about = {"oa": self._best_oa, "epoch": epoch}
            self._setup.runtime.ranks.on_rank_zero(
                checkpoint.FORMAT.write, self._path, self._model.state_dict(), about
            )
        return scores

    def restore(self) -> int:
        """Put the best weights into the model, and return their epoch."""
        weights, description = checkpoint.FORMAT.read(self._path)
        self._model.load_state_dict(weights)
        return description["epoch"]


def _live_scores(setup: Setup, model: Classifier, part: str) -> dict[str, float]:
    logits = live_logits(model, setup.loader, getattr(setup.split, part), setup.runtime)
    return {
        f"{part}_{name}": each for name, each in setup.task.quick_scores(logits, setup.labels(part)).items()
    }
