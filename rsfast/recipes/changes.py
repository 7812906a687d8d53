"""The user's changes to a recipe: `--epochs`, `--batch-size` and `--set`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from rsfast.recipes.recipe import RECIPES, Recipe
from rsfast.runtime.errors import RsfastError


def make_recipe(
    name: str,
    epochs: int | None = None,
    batch_size: int | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Recipe:
    """The named recipe with the user's changes. A key is a field's name, alone or after its owner's."""
    if name not in RECIPES:
        raise RsfastError(f"Unknown recipe '{name}'. Choose from {', '.join(RECIPES)}.")
    recipe = RECIPES[name]
    implied: dict[str, Any] = {}
    if epochs is not None:
        implied |= {
            "epochs": epochs,
            "teacher_epochs": epochs,
            "closing_epochs": recipe.closing_epochs and epochs,
        }
    if batch_size is not None:
        implied |= {"batch_size": batch_size, "least_steps": 0}
    paths = [path for path in _paths(recipe) if path != ("name",)]
    for key, value in (implied | dict(changes or {})).items():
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
