"""What is learnt. A task owns its targets, its loss, its metrics, and how logits become an answer."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rsfast.models.metrics import Evaluation, calibration_error, evaluation_of


class Task(Protocol):
    """Logits are fp32, shaped (images, classes). Labels are as a dataset stores them."""

    def targets(self, labels: Tensor) -> Tensor:
        """Rows that may be mixed, as CutMix does."""

    def loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor | None, smoothing: float) -> Tensor:
        """The mean over the batch."""

    def confidences(self, logits: Tensor) -> Tensor:
        """From 0 to 1, for every class."""

    def divergence(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Kullback and Leibler's, from the teacher's confidences."""

    def answers(self, logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """Confidences and their classes, the best first."""

    def evaluate(self, logits: Tensor, labels: np.ndarray) -> Evaluation:
        """All that a run reports of a test set."""

    def quick_scores(self, logits: Tensor, labels: np.ndarray) -> dict[str, float]:
        """For curves and for weighting an ensemble. `loss` is among them."""


@dataclass(frozen=True)
class SingleLabel:
    """Each image has one class."""

    classes: tuple[str, ...]

    def targets(self, labels: Tensor) -> Tensor:
        return (labels[:, None] == torch.arange(len(self.classes), device=labels.device)).float()

    def loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor | None, smoothing: float) -> Tensor:
        return functional.cross_entropy(logits, targets, class_weights, label_smoothing=smoothing)

    def confidences(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def divergence(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        own, wanted = logits.log_softmax(1), teacher_logits.log_softmax(1)
        return functional.kl_div(own, wanted, reduction="batchmean", log_target=True)

    def answers(self, logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
        ranked = self.confidences(logits).sort(descending=True, stable=True)  # a tie goes to the first class
        return ranked.values[:, :top], ranked.indices[:, :top]

    def evaluate(self, logits: Tensor, labels: np.ndarray) -> Evaluation:
        guesses = logits.argmax(1).numpy()
        error = calibration_error(self.confidences(logits).amax(1).numpy(), guesses == labels)
        return {**evaluation_of(guesses, labels, self.classes), "calibration_error": error}

    def quick_scores(self, logits: Tensor, labels: np.ndarray) -> dict[str, float]:
        oa = (logits.argmax(1).numpy() == labels).mean()
        return {"oa": float(oa), "loss": float(functional.cross_entropy(logits, torch.tensor(labels)))}
