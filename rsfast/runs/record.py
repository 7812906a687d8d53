"""What a run found. Its JSON form is `metrics.json`, and what `--json` prints."""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from rsfast.models.metrics import ClassScores, Scores


@dataclass(frozen=True)
class Record:
    """The scores of one model. A teacher, a member or a stage has a record inside its run's."""

    test: Scores
    per_class: dict[str, ClassScores] | None = None
    confusion: list[list[int]] | None = None
    calibration_error: float | None = None
    protocol: str | None = None
    folds: tuple[Scores, ...] = ()
    cross_validated: str | None = None  # whose scores these then are: model, teacher or student
    training_seconds: float | None = None
    seconds: float | None = None  # of the run's last attempt
    best_epoch: int | None = None
    stages: tuple["Record", ...] = ()
    # Of a record inside another:
    name: str | None = None
    run: str | None = None
    model: str | None = None
    images: int | None = None  # that a stage trained on
    second_test: Scores | None = None
    # Of a student, and of its teacher:
    teacher: "Record | None" = None
    unlabelled: int | None = None
    engine: str | None = None
    precision: str | None = None
    stored_epochs: int | None = None
    # Of an ensemble:
    members: tuple["Record", ...] = ()
    sweep: list[dict[str, float]] | None = None
    alpha: float | None = None
    # Of a two-speed model:
    fast: "Record | None" = None
    slow: "Record | None" = None
    weight: float | None = None
    fitted_weight: float | None = None
    version: str | None = None
    earlier_version: str | None = None
    comparison: dict[str, dict[str, Scores]] | None = None  # by test images, then old and new

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        known = {each.name: content[each.name] for each in fields(cls) if each.name in content}
        inner = {key: cls.from_json(known[key]) for key in known.keys() & {"teacher", "fast", "slow"}}
        lists = {key: tuple(map(cls.from_json, known[key])) for key in known.keys() & {"stages", "members"}}
        known.update(inner | lists, test=content["test"])
        return cls(**known)

    def as_json(self) -> dict[str, Any]:
        given = asdict(
            self, dict_factory=lambda pairs: {key: each for key, each in pairs if each not in (None, ())}
        )
        return json.loads(json.dumps(given))

    def brief(self) -> Self:
        return replace(self, per_class=None, confusion=None)
