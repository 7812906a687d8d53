"""Scoring a model on a study's held-out images, while it trains and when it is done."""

from pathlib import Path

from torch import Tensor

from rsfast.inference.evaluation import frozen_logits, live_logits
from rsfast.inference.metrics import accuracy, log_loss
from rsfast.models.classifier import Classifier
from rsfast.recipes.study import Study
from rsfast.runtime.tensor_files import TensorFormat
from rsfast.training import checkpoint

LOGITS_NAME = "logits.safetensors"
LOGITS = TensorFormat("logits", version=1, if_damaged="Delete its run folder to train that model again.")
VALIDATIONS_PER_STAGE = 5


def held_out_logits(study: Study, model: Classifier) -> dict[str, Tensor]:
    """Kept beside each model, so that one pass serves every ensemble that it joins."""
    parts = {"validation": study.split.validation, "test": study.split.test}
    return {
        name: frozen_logits(model, study.loader, part, study.runtime)
        for name, part in parts.items()
        if len(part)
    }


def validation_points(study: Study, model: Classifier, epochs: int, epoch: int) -> dict[str, float]:
    """Scores for the curves, after some of the epochs. Nothing is chosen by them."""
    if len(study.split.validation) == 0 or (epochs - epoch) % max(1, epochs // VALIDATIONS_PER_STAGE):
        return {}
    return _live_scores(study, model, "validation")


class BestEpoch:
    """Keeps the weights of the epoch that scores best on the test set, as the FST paper does."""

    def __init__(self, study: Study, model: Classifier, stage_checkpoint: Path) -> None:
        self._study, self._model, self._path = study, model, stage_checkpoint.with_stem("best")
        self._best_oa = study.runtime.ranks.once(self._best_so_far, stage_checkpoint)

    def _best_so_far(self, stage_checkpoint: Path) -> float:
        if self._path.exists():
            return checkpoint.FORMAT.read(self._path)[1]["oa"]
        checkpoint.discard_checkpoint(stage_checkpoint)  # the best of its epochs would be unknown
        return -1.0

    def __call__(self, epoch: int) -> dict[str, float]:
        scores = _live_scores(self._study, self._model, "test")
        if scores["test_oa"] > self._best_oa:
            self._best_oa = scores["test_oa"]
            about = {"oa": self._best_oa, "epoch": epoch}
            self._study.runtime.ranks.once(
                checkpoint.FORMAT.write, self._path, self._model.state_dict(), about
            )
        return scores

    def restore(self) -> int:
        """Put the best weights into the model, and return their epoch."""
        weights, description = checkpoint.FORMAT.read(self._path)
        self._model.load_state_dict(weights)
        return description["epoch"]


def _live_scores(study: Study, model: Classifier, part: str) -> dict[str, float]:
    logits = live_logits(model, study.loader, getattr(study.split, part), study.runtime)
    labels = study.labels(part)
    return {f"{part}_oa": accuracy(logits, labels), f"{part}_loss": log_loss(logits, labels)}
