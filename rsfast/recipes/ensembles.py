"""Weighting the members of an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rsfast.inference.metrics import accuracy, log_loss
from rsfast.models.classifier import Classifier, Mix, combine
from rsfast.models.model_file import read_model
from rsfast.recipes.runs import Run
from rsfast.recipes.scoring import LOGITS, LOGITS_NAME
from rsfast.recipes.study import Study
from rsfast.runtime.errors import RsfastError

SWEEP = tuple(tenths / 10 for tenths in range(1, 10))


@dataclass(frozen=True)
class Member:
    name: str
    model: Classifier
    logits: dict[str, Tensor]  # of the validation and test images
    seconds: float = 0.0

    @classmethod
    def of(cls, name: str, run: Run) -> "Member":
        logits, _ = LOGITS.read(run.path / LOGITS_NAME)
        return cls(name, read_model(run.model), logits, run.metrics["training_seconds"])


def weights_for(alpha: float, members: int) -> list[float]:
    """The first member takes alpha, and the others share what is left."""
    return [alpha] + [(1 - alpha) / (members - 1) for _ in range(members - 1)]


def mixed_logits(members: Sequence[Member], part: str, alpha: float, mix: Mix) -> Tensor:
    return combine([member.logits[part] for member in members], weights_for(alpha, len(members)), mix)


def sweep(study: Study, members: Sequence[Member], alphas: Sequence[float], mix: Mix) -> list[dict[str, Any]]:
    """Scores on the images that the protocol makes its choices on."""
    labels = study.labels(study.choosing_part)
    mixed = {alpha: mixed_logits(members, study.choosing_part, alpha, mix) for alpha in alphas}
    return [
        {"alpha": alpha, "oa": accuracy(each, labels), "loss": log_loss(each, labels)}
        for alpha, each in mixed.items()
    ]


def best_alpha(study: Study, rows: list[dict[str, Any]]) -> float:
    # A validation set is too small for accuracy to tell weights apart.
    return min(rows, key=lambda row: -row["oa"] if study.protocol == "paper" else row["loss"])["alpha"]


def join(study: Study, members: Sequence[Member], alpha: float, mix: Mix) -> Classifier:
    """One model of them all. A member that is an ensemble itself adds its networks."""
    models = [member.model for member in members]
    if len(models) == 1:
        mix = models[0].mix
    networks, weights = [], []
    for member, share in zip(members, weights_for(alpha, len(members)), strict=True):
        if len(member.model.networks) > 1 and member.model.mix != mix:
            raise RsfastError(
                f"{member.name} averages {member.model.mix}, not {mix}. Use it as the only teacher."
            )
        networks += member.model.networks
        weights += [share * weight for weight in member.model.weights]
    return Classifier(study.card().having_seen(*(model.card for model in models)), networks, weights, mix)
