"""The commands that train."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import rsfast
from rsfast.cli.options import DeviceOption, given, with_training_options
from rsfast.cli.output import JsonFlag, print_json, print_scores

if TYPE_CHECKING:
    from rsfast.recipes.runs import Run

MODEL_HELP = "A short name (b0, b1, mbv2, ..), a timm name or an rsfast model file."
RecipeOption = Annotated[str | None, Option(help="fast, or a paper's settings: slt.")]
TeachersOption = Annotated[
    str | None, Option(metavar="M,..", help="Models, the first of which takes alpha; or heavy.")
]


@with_training_options
def train(
    model: Annotated[str, Option(help=MODEL_HELP)],
    recipe: RecipeOption = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Train one model."""
    print_run(rsfast.train(model=model, **given(recipe=recipe), **options), as_json)


@with_training_options
def teach(
    teachers: TeachersOption = None, recipe: RecipeOption = None, as_json: JsonFlag = False, **options: Any
) -> None:
    """Train the teachers and weight them into an ensemble."""
    print_run(rsfast.teach(**given(teachers=teachers, recipe=recipe), **options), as_json)


@with_training_options
def distill(
    student: Annotated[str, Option(help=MODEL_HELP)],
    teachers: TeachersOption = None,
    recipe: RecipeOption = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Train the teachers that are lacking, then a small student."""
    print_run(rsfast.distill(student=student, **given(teachers=teachers, recipe=recipe), **options), as_json)


def demo(device: DeviceOption = None, as_json: JsonFlag = False) -> None:
    """Do the whole job on generated scenes."""
    print_run(rsfast.demo(device), as_json)


def print_run(run: "Run", as_json: bool) -> None:
    summary = run.summary()
    if as_json:
        print_json(summary)
        return
    scores = {"model": run.test}
    if "teacher" in summary:
        scores = {"teacher": summary["teacher"]["test"], "student": run.test}
    print_scores(scores, summary["protocol"])
    if "alpha" in summary:
        print(f"Alpha: {summary['alpha']}")
    print(f"Model: {run.model}")
