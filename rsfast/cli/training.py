"""The commands that train."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import rsfast
from rsfast.cli.options import DeviceOption, given, with_training_options
from rsfast.cli.output import JsonFlag, print_json, print_scores
from rsfast.runtime.console import console

if TYPE_CHECKING:
    from rsfast.runs.folder import Run
    from rsfast.runs.record import Record

MODEL_HELP = "A short name (b0, b1, mbv2, ..), a timm name or an rsfast model file."
RecipeOption = Annotated[str | None, Option(help="fast, or a paper's settings: slt, fst, hscnn or vit.")]
TeachersOption = Annotated[
    str | None,
    Option(metavar="M,..", help="dinov2, frozen:NAME, heavy, or models to train. The first takes alpha."),
]
LabelsOption = Annotated[int | None, Option(help="Keep only this many training labels of each class.")]
FoldsOption = Annotated[int | None, Option(help="Train on every label, and score by this many folds.")]


@with_training_options
def train(
    model: Annotated[str, Option(help=MODEL_HELP)],
    recipe: RecipeOption = None,
    labels_per_class: LabelsOption = None,
    folds: FoldsOption = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Train one model."""
    options |= given(recipe=recipe, labels_per_class=labels_per_class, folds=folds)
    print_run(rsfast.train(model=model, **options), as_json)


@with_training_options
def teach(
    teachers: TeachersOption = None,
    recipe: RecipeOption = None,
    labels_per_class: LabelsOption = None,
    folds: FoldsOption = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Train the teachers and weight them into an ensemble."""
    options |= given(recipe=recipe, labels_per_class=labels_per_class, folds=folds)
    print_run(rsfast.teach(teachers=teachers, **options), as_json)


@with_training_options
def distill(
    student: Annotated[str | None, Option(help=f"{MODEL_HELP} By default one that suits the data.")] = None,
    teachers: TeachersOption = None,
    unlabelled: Annotated[
        list[str] | None,
        Option(metavar="X", help="A folder, archive, scene or dataset to learn from too. May be repeated."),
    ] = None,
    recipe: RecipeOption = None,
    labels_per_class: LabelsOption = None,
    folds: FoldsOption = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Have a large teacher train a small student, on a few labels and any unlabelled tiles."""
    options |= given(recipe=recipe, labels_per_class=labels_per_class, folds=folds)
    print_run(rsfast.distill(student=student, teachers=teachers, unlabelled=unlabelled, **options), as_json)


@with_training_options
def two_speed(
    slow: Annotated[str | None, Option(help="The slow member; by default ViT-B/16.")] = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Train HS-CNN and a slow member on growing shares of the data."""
    print_run(rsfast.two_speed(**given(slow=slow), **options), as_json)


@with_training_options
def update(
    model: Annotated[Path, Argument(help="A two-speed model file, or the run folder that holds it.")],
    major: Annotated[bool, Option("--major", help="Retrain the slow member too.")] = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Add the imagery of --data to a two-speed model."""
    print_run(rsfast.update(model, major=major, **options), as_json)


def demo(device: DeviceOption = None, as_json: JsonFlag = False) -> None:
    """Do the whole job on generated scenes."""
    print_run(rsfast.demo(device), as_json)


def print_run(run: "Run", as_json: bool) -> None:
    if console.quiet:  # under torchrun, on all ranks but one
        return
    if as_json:
        print_json(run.summary())
        return
    record = run.record
    print_scores({name: each.as_json() for name, each in _named_records(record).items()}, record.protocol)
    if record.cross_validated:
        print(f"These are the {record.cross_validated}'s scores over {len(record.folds)} folds.")
        if record.teacher and record.cross_validated == "teacher":
            print("To score the student itself, add --folds 5.")
    facts = {
        "Unlabelled tiles": record.unlabelled or None,
        "Alpha": record.alpha if len(record.members) > 1 else None,
        "Weight": record.weight,
        "Version": record.version,
        "Model": run.model,
    }
    print(*(f"{name}: {fact}" for name, fact in facts.items() if fact is not None), sep="\n")


def _named_records(record: "Record") -> dict[str | None, "Record"]:
    """Every model that a run scored."""
    if record.comparison:
        versions = {"old": record.earlier_version, "new": record.version}
        return {
            f"{versions[age]} on {images} test images": type(record)(test)
            for images, tests in record.comparison.items()
            for age, test in tests.items()
        }
    if len(record.members) == 1:
        return {record.members[0].name: record}
    if record.teacher and record.cross_validated == "teacher":
        return {"teacher": record.teacher}
    records = {member.name: member for member in record.members}
    if record.teacher:
        records["teacher"] = record.teacher
    for stage in record.stages:
        if stage.fast and stage.slow:
            records |= {f"{stage.name} fast": stage.fast, f"{stage.name} slow": stage.slow}
        records[f"{stage.name} ensemble" if stage.slow else stage.name] = stage
        if stage.second_test:
            records[f"{stage.name} on testing.h5"] = type(record)(stage.second_test)
    if not record.stages:
        records["student" if record.teacher else "ensemble" if records else "model"] = record
    return records
