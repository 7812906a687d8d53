"""The user's changes to a recipe: `--epochs`, `--batch-size` and `--set`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from rsfast.recipes.recipe import FAST, FAST_WITH_POOL, RECIPES, Recipe
from rsfast.runtime.errors import RsfastError


@dataclass(frozen=True)
class Overrides:
    epochs: int | None = None  # of every stage
    batch_size: int | None = None
    set: dict[str, Any] = field(default_factory=dict)  # by a field's name, alone or after its owner's

    def apply(self, name: str, with_pool: bool = False) -> Recipe:
        if name not in RECIPES:
            raise RsfastError(f"Unknown recipe '{name}'. Choose from {', '.join(RECIPES)}.")
        recipe = FAST_WITH_POOL if with_pool and name == FAST.name else RECIPES[name]
        implied: dict[str, Any] = {}
        if self.epochs is not None:
            implied |= dict.fromkeys(
                ["epochs", "teacher_epochs"] + ["closing_epochs"] * bool(recipe.closing_epochs), self.epochs
            )
        if self.batch_size is not None:
            implied |= {"batch_size": self.batch_size, "least_steps": 0, "cpu_batch_pixels": 0}
        if any(_path_to(key, recipe)[-1] in ("epochs", "teacher_epochs") for key in implied | self.set):
            implied |= {"least_views": 0, "most_views": 0}
        if any(_path_to(key, recipe)[-1] == "learning_rate" for key in self.set):
            implied |= {"delicate_rate": 1.0}
        for key, value in (implied | self.set).items():
            recipe = _replace_at(recipe, _path_to(key, recipe), _parsed(value))
        if recipe.head == "zero" and recipe.distillation.loss == "dist" and not recipe.distillation.ramp:
            raise RsfastError(
                "With head=zero, DIST's first gradient explodes. Set ramp above 0, or head=random."
            )
        return recipe

    def then(self, later: "Overrides") -> "Overrides":
        epochs = self.epochs if later.epochs is None else later.epochs
        batch_size = self.batch_size if later.batch_size is None else later.batch_size
        # A later --epochs must also outrank an earlier --set epochs.
        outranked = [name for name in ("epochs", "batch_size") if getattr(later, name) is not None]
        kept = {key: value for key, value in self.set.items() if key.rpartition(".")[2] not in outranked}
        return Overrides(epochs, batch_size, kept | later.set)

    def only(self, member: str, other: str) -> "Overrides":
        """Those that reach one of two members."""
        own = {
            key.removeprefix(f"{member}."): value
            for key, value in self.set.items()
            if not key.startswith(f"{other}.")
        }
        return replace(self, set=own)


def _path_to(key: str, recipe: Recipe) -> tuple[str, ...]:
    paths = [path for path in _paths(recipe) if path != ("name",)]
    tail = tuple(key.replace("-", "_").split("."))
    if found := [path for path in paths if path[-len(tail) :] == tail]:
        return found[0]
    raise RsfastError(f"Unknown setting '{key}'. Choose from {', '.join(path[-1] for path in paths)}.")


def _paths(settings: Any) -> Iterator[tuple[str, ...]]:
    for name, value in vars(settings).items():
        yield from ((name, *path) for path in (_paths(value) if is_dataclass(value) else [()]))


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
