"""Commands that train: `train`, `teach`, `distill`, `two_speed` and `update`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from rsfast.api.arguments import Data, Models, Sources, model_list, model_name, source_list
from rsfast.data.dataset import open_dataset
from rsfast.models.classifier import Protocol
from rsfast.recipes import distill as slt
from rsfast.recipes import single, updating
from rsfast.recipes import two_speed as schedule
from rsfast.recipes.overrides import Overrides
from rsfast.recipes.recipe import FAST
from rsfast.recipes.setup import Setup
from rsfast.recipes.taught import remember_teachers
from rsfast.runs.folder import Run
from rsfast.runtime.device import choose_runtime


class Options(TypedDict, total=False):
    """What the training commands share. Each is the command line's option of that name."""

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
    tensorboard: bool
    device: str
    out: Path | str


class LabelOptions(Options, total=False):
    """Those of `train`, `teach` and `distill`."""

    labels_per_class: int
    folds: int


def train(
    data: Data = None, *, model: str | Path, recipe: str = FAST.name, **options: Unpack[LabelOptions]
) -> Run:
    """Train one model."""
    setup, overrides, out = _prepare(data, options, LabelOptions)
    return single.train(setup, overrides.apply(recipe), model_name(model), out)


def teach(
    data: Data = None, *, teachers: Models = None, recipe: str = FAST.name, **options: Unpack[LabelOptions]
) -> Run:
    """Train the teachers and weight them into an ensemble, which `distill` then uses."""
    setup, overrides, out = _prepare(data, options, LabelOptions)
    run = slt.teach(setup, overrides.apply(recipe), model_list(teachers), out)
    remember_teachers(setup, recipe, run)
    return run


def distill(
    data: Data = None,
    *,
    student: str | Path | None = None,
    teachers: Models = None,
    unlabelled: Sources = (),
    recipe: str = FAST.name,
    **options: Unpack[LabelOptions],
) -> Run:
    """Make the teacher if it is lacking, then train the student on the labelled and the unlabelled tiles."""
    setup, overrides, out = _prepare(data, options, LabelOptions)
    overrides.apply(recipe)  # so that a bad setting fails before the pool is read
    setup = setup.with_unlabelled(source_list(unlabelled))
    suited = overrides.apply(recipe, with_pool=len(setup.learnt.unlabelled) > 0)
    return slt.distill(
        setup, suited, None if student is None else model_name(student), model_list(teachers), out
    )


def two_speed(data: Data = None, *, slow: str | Path = schedule.SLOW, **options: Unpack[Options]) -> Run:
    """Train HS-CNN and a slow member on growing shares of the data, T1 to T4."""
    setup, overrides, out = _prepare(data, options)
    return schedule.two_speed(setup, overrides, model_name(slow), out)


def update(model: str | Path, data: Data = None, *, major: bool = False, **options: Unpack[Options]) -> Run:
    """Add `data` to a two-speed model and retrain its fast member; with `major`, its slow member too."""
    setup, overrides, out = _prepare(data, options)
    return updating.update(setup, overrides, Path(model), major, out)


def _prepare(data: Data, options: Options, known: type = Options) -> tuple[Setup, Overrides, Path | None]:
    fields, overrides, out = sort_options(options, known)
    fields["runtime"] = fields["runtime"].with_all_ranks()
    return Setup(open_dataset(data), **fields), overrides, out


def sort_options(options: Options, known: type = Options) -> tuple[dict[str, Any], Overrides, Path | None]:
    """Those that are fields of a `Setup`, those that change a recipe, and the output folder."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"Unknown options {sorted(unknown)}. Recipe fields go in set={{...}}.")
    given: dict[str, Any] = {name: value for name, value in _plain(options).items() if value is not None}
    overrides = Overrides(
        given.pop("epochs", None), given.pop("batch_size", None), _plain(given.pop("set", {}))
    )
    out = Path(given.pop("out")).absolute() if "out" in given else None
    if "split_lists" in given:
        given["split_lists"] = Path(given["split_lists"])
    if "loader" in given:
        given["loader_kind"] = given.pop("loader")
    given["runtime"] = choose_runtime(given.pop("device", None))
    return given, overrides, out


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """With Python's numbers in place of NumPy's, which sweeps hand over."""
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
