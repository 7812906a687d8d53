"""Weighting the members of an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from rsfast.inference.evaluation import frozen_logits
from rsfast.models.classifier import Classifier, Mix, Protocol, combine
from rsfast.models.model_file import read_model
from rsfast.recipes.setup import Setup
from rsfast.runs.folder import LOGITS, LOGITS_NAME, Run
from rsfast.runs.record import Record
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
        if not (path := run.path / LOGITS_NAME).exists():
            raise RsfastError(f"{path} is gone. {LOGITS.if_damaged}")
        logits, _ = LOGITS.read(path)
        return cls(name, read_model(run.model), logits, run.record.training_seconds or 0.0)

    def record(self, setup: Setup) -> Record:
        return Record(setup.test_scores(self.logits["test"])["test"], training_seconds=self.seconds)

    def on_new_validation(self, setup: Setup) -> "Member":
        validation = frozen_logits(self.model, setup.loader, setup.split.validation, setup.runtime)
        return replace(self, logits=self.logits | {"validation": validation})


def weights_for(alpha: float, members: int) -> list[float]:
    """The first member takes alpha, and the others share what is left."""
    return [alpha] + [(1 - alpha) / (members - 1) for _ in range(members - 1)]


def mixed_logits(members: Sequence[Member], part: str, alpha: float, mix: Mix) -> Tensor:
    return combine([member.logits[part] for member in members], weights_for(alpha, len(members)), mix)


def sweep(
    setup: Setup, members: Sequence[Member], alphas: Sequence[float], mix: Mix, part: str
) -> list[dict[str, Any]]:
    scores = partial(setup.task.quick_scores, labels=setup.labels(part))
    return [{"alpha": alpha} | scores(mixed_logits(members, part, alpha, mix)) for alpha in alphas]


def best_alpha(rows: list[dict[str, Any]], protocol: Protocol) -> float:
    # A validation set is too small for accuracy to tell weights apart.
    return min(rows, key=lambda row: -row["oa"] if protocol == "paper" else row["loss"])["alpha"]


def join(setup: Setup, members: Sequence[Member], alpha: float, mix: Mix) -> Classifier:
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
    return Classifier(setup.card().having_seen(*(model.card for model in models)), networks, weights, mix)
