"""Options that several commands share. Their defaults live in the API, so here they are all None."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rsfast.runtime.errors import RsfastError

DataOption = Annotated[str | None, Option(help="A converted dataset; may be left out if there is only one.")]
DeviceOption = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or mps; by default an NVIDIA GPU if there is one.")
]
LoaderOption = Annotated[str | None, Option(help="native, ffcv or dali.")]
TtaFlag = Annotated[bool, Option("--tta", help="Average over flips and quarter turns, for 8 times the work.")]
PrecisionOption = Annotated[
    str | None, Option(help="fp32, or bf16 for a long job, if its labels pass a trial.")
]

_TRAINING_OPTIONS = {
    "data": DataOption,
    "train_ratio": Annotated[
        float | None, Option(help="The share of each class to train on. 1 scores by cross-validation.")
    ],
    "epochs": Annotated[int | None, Option(help="For every stage that has to be trained.")],
    "batch_size": Annotated[int | None, Option(help="Images in each step.")],
    "seed": Annotated[int | None, Option(help="Of first weights, order and augmentation.")],
    "split_seed": Annotated[int | None, Option(help="Of the split.")],
    "split_lists": Annotated[Path | None, Option(help="A folder of lists that give the split.")],
    "protocol": Annotated[
        str | None, Option(help="honest chooses on validation images, paper on the test set.")
    ],
    "loader": LoaderOption,
    "device": DeviceOption,
    "out": Annotated[Path | None, Option(help="The run folder.")],
    "pretrained": Annotated[
        bool | None, Option("--pretrained/--no-pretrained", help="Start from ImageNet weights.")
    ],
    "tensorboard": Annotated[bool | None, Option("--tensorboard", help="Log the curves for TensorBoard.")],
    "set": Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Change any field of the recipe.")],
}


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def with_training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to `command`, which receives those that were given in its `**options`."""

    @functools.wraps(command)
    def with_options(**options: Any) -> None:
        command(**given(**options | {"set": _changes(options["set"] or [])}))

    *own, _ = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _TRAINING_OPTIONS.items()
    ]
    with_options.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return with_options


def _changes(assignments: list[str]) -> dict[str, str]:
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise RsfastError(f"--set takes KEY=VALUE, such as learning_rate=1e-4, not '{assignment}'.")
        changes[key.strip()] = value.strip()
    return changes
