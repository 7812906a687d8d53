"""Commands that train: `train`, `teach` and `distill`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from rsfast.data.dataset import Dataset, open_dataset
from rsfast.models.classifier import Protocol
from rsfast.recipes import single, slt
from rsfast.recipes.changes import make_recipe
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.runs import Run
from rsfast.recipes.study import Study
from rsfast.runtime.device import choose_runtime

Data = Dataset | str | Path | None


class Options(TypedDict, total=False):
    """What the training commands share. Each is the command line's option of that name."""

    recipe: str
    epochs: int
    batch_size: int
    set: Mapping[str, Any]
    train_ratio: float
    split_seed: int
    split_lists: Path | str
    protocol: Protocol
    seed: int
    loader: str
    pretrained: bool
    device: str
    out: Path | str


def train(data: Data = None, model: str | Path = "b1", **options: Unpack[Options]) -> Run:
    """Train one model."""
    study, recipe, out = prepare(data, options)
    return single.train(study, recipe, str(model), out)


def teach(
    data: Data = None, teachers: str | Sequence[str | Path] | None = None, **options: Unpack[Options]
) -> Run:
    """Train the teachers and weight them into an ensemble, which `distill` then uses."""
    study, recipe, out = prepare(data, options)
    run = slt.teach(study, recipe, model_list(teachers), out)
    slt.remember_teachers(study, recipe, run)
    return run


def distill(
    data: Data = None,
    student: str | Path = "b1",
    teachers: str | Sequence[str | Path] | None = None,
    **options: Unpack[Options],
) -> Run:
    """Train the teachers that are lacking, then the student."""
    study, recipe, out = prepare(data, options)
    return slt.distill(study, recipe, str(student), model_list(teachers), out)


def prepare(data: Data, options: Options) -> tuple[Study, Recipe, Path | None]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"Unknown options {sorted(unknown)}. Recipe fields go in set={{...}}.")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    recipe = make_recipe(
        given.pop("recipe", "fast"),
        given.pop("epochs", None),
        given.pop("batch_size", None),
        given.pop("set", {}),
    )
    out = Path(given.pop("out")).absolute() if "out" in given else None
    if "split_lists" in given:
        given["split_lists"] = Path(given["split_lists"])
    if "loader" in given:
        given["loader_kind"] = given.pop("loader")
    runtime = choose_runtime(given.pop("device", None))
    return Study(open_dataset(data), runtime, **given), recipe, out


def model_list(models: str | Path | Sequence[str | Path] | None) -> list[str] | None:
    """Models as a list, or as the command line's "a,b,c"."""
    if isinstance(models, str | Path):
        return [name.strip() for name in str(models).split(",") if name.strip()]
    return None if models is None else [str(name) for name in models]
