"""Recipes: every setting of a method, and how users change them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from typing import Any, Literal

from rsfast.augment.chain import CHAINS
from rsfast.runtime.errors import RsfastError
from rsfast.training.settings import Count, Distillation, Stage, Validated, Whole


@dataclass(frozen=True)
class Recipe(Validated):
    name: str
    stage: Stage
    teacher_epochs: Count
    distillation: Distillation
    head: Literal["random", "zero"] = "random"  # how a new classifier starts
    least_side: Whole = 0  # smaller images are enlarged to it inside the model

    def training_identity(self) -> dict[str, Any]:
        """The settings that shape a model trained without a teacher."""
        return {
            key: value for key, value in asdict(self).items() if key not in ("teacher_epochs", "distillation")
        }

    def for_teachers(self) -> "Recipe":
        return replace(self, stage=replace(self.stage, epochs=self.teacher_epochs))


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            "fast",
            Stage(epochs=20, batch_size=64, learning_rate=1e-3, chain=CHAINS["uniform"], warm_up=0.15),
            teacher_epochs=20,
            distillation=Distillation(ramp=0.15),
            head="zero",
        ),
        Recipe(
            "slt",
            Stage(epochs=1200, batch_size=64, learning_rate=2e-4, chain=CHAINS["slt"], weight_decay=1e-6),
            teacher_epochs=300,
            distillation=Distillation(),
        ),
    )
}


def make_recipe(name: str, epochs: int | None, batch_size: int | None, changes: Mapping[str, Any]) -> Recipe:
    """The named recipe with the user's changes. `epochs` applies to every stage."""
    if name not in RECIPES:
        raise RsfastError(f"Unknown recipe '{name}'. Choose from {', '.join(RECIPES)}.")
    recipe = RECIPES[name]
    common = {"epochs": epochs, "teacher_epochs": epochs, "batch_size": batch_size}
    paths = [path for path in _paths(recipe) if path != ("name",)]
    for key, value in (
        {key: value for key, value in common.items() if value is not None} | dict(changes)
    ).items():
        tail = tuple(key.replace("-", "_").split("."))
        if not (path := next((path for path in paths if path[-len(tail) :] == tail), None)):
            raise RsfastError(
                f"Unknown setting '{key}'. Choose from {', '.join(path[-1] for path in paths)}."
            )
        recipe = _replace_at(recipe, path, _parsed(value))
    if recipe.head == "zero" and recipe.distillation.loss == "dist" and not recipe.distillation.ramp:
        raise RsfastError("With head=zero, DIST's first gradient explodes. Set ramp above 0, or head=random.")
    return recipe


def _paths(settings: Any) -> Iterator[tuple[str, ...]]:
    for field in fields(settings):
        value = getattr(settings, field.name)
        yield from ((field.name, *path) for path in (_paths(value) if is_dataclass(value) else [()]))


def _replace_at(settings: Any, path: tuple[str, ...], value: Any) -> Any:
    name, *rest = path
    return replace(
        settings, **{name: _replace_at(getattr(settings, name), tuple(rest), value) if rest else value}
    )


def _parsed(value: Any) -> Any:
    """Text from the command line as the number, truth value or pair that it spells."""
    if not isinstance(value, str):
        return value
    if "," in value:
        return tuple(_parsed(part) for part in value.strip("[]()").split(","))
    for parse in int, float, lambda text: json.loads(text.lower()):
        try:
            return parse(value)
        except ValueError:
            continue
    return value
