"""Distillation. The teacher is a frozen foundation model or, as in the SLT paper, an ensemble of CNNs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rsfast.models.bodies import full_name
from rsfast.models.model_file import MODEL_NAME, names_a_file
from rsfast.models.names import FROZEN, TEACHERS
from rsfast.models.network import frozen_side
from rsfast.recipes.ensembles import SWEEP, Member, best_alpha, join, mixed_logits, sweep
from rsfast.recipes.frozen import FOUNDATION, LARGER_FOUNDATION, frozen_member, is_frozen, start_frozen
from rsfast.recipes.recipe import FAST, Recipe
from rsfast.recipes.scoring import held_out_logits
from rsfast.recipes.setup import Setup
from rsfast.recipes.single import train
from rsfast.recipes.start import is_delicate, model_identity, open_for, start_model
from rsfast.recipes.taught import is_trained_enough, last_taught
from rsfast.runs.folder import Run, RunFolder
from rsfast.runs.record import Record
from rsfast.runtime.console import note
from rsfast.runtime.device import half_precision
from rsfast.runtime.errors import RsfastError

MOST_SCORED_BY_FROZEN = 6000  # test images: more would cost a job minutes, for a score that it only reports
# As many pixels as the larger foundation model gets through in a few minutes, if it runs in 16 bits.
PIXELS_FOR_LARGER_TEACHER = {"cpu": 3000 * 224**2, "gpu": 200_000 * 224**2}


def distill(
    setup: Setup, recipe: Recipe, student: str | None, teachers: Sequence[str] | None, out: Path | None = None
) -> Run:
    """Find or make the teacher, and then train the student on what it says."""
    student = student or usual_student(setup)
    teacher = last_taught(setup, recipe, None if teachers is None else member_identities(teachers))
    if teacher:
        teachers = teachers or [str(member.name) for member in teacher.record.members]
        if not is_trained_enough(setup, recipe, teacher):
            note(f"The teachers in {teacher.path} had fewer epochs than this job gives, so they train again.")
            teacher = None
        elif setup.is_cross_validated or (len(setup.learnt.unlabelled) and any(map(is_frozen, teachers))):
            teacher = None  # it knows neither these folds nor these tiles
    teachers = usual_teachers(setup, recipe) if teachers is None else teachers
    if teacher:
        note(f"Using the teachers that `teach` last made for this data, split and recipe: {teacher.path}")
    else:
        start_model(setup, recipe, student)  # so that a bad student fails before the teachers train
        teacher = teach(for_teaching(setup, teachers), recipe, teachers)
    train_fold = partial(distill, recipe=recipe, student=student, teachers=teachers) if setup.folds else None
    return train(setup, recipe, student, out, teacher, train_fold)


def usual_student(setup: Setup) -> str:
    """Among many tiles a small network learns all that the teacher knows. Few labels need a stronger one."""
    return "mbv4" if len(setup.learnt.unlabelled) else "b1"


def usual_teachers(setup: Setup, recipe: Recipe) -> list[str]:
    """Only unlabelled tiles pass on what a better teacher knows, so without them the cheapest will do."""
    if recipe.name != FAST.name or not setup.pretrained:
        return ["teacher"]
    tiles = len(setup.learnt.indices) + len(setup.split.validation) + len(setup.split.test)
    affordable = PIXELS_FOR_LARGER_TEACHER[setup.runtime.kind] / (
        1 if half_precision(setup.runtime.device) else 4
    )
    is_small = tiles * frozen_side(setup.data.shape[:2]) ** 2 <= affordable
    return [LARGER_FOUNDATION if len(setup.learnt.unlabelled) and is_small else FOUNDATION]


def for_teaching(setup: Setup, teachers: Sequence[str]) -> Setup:
    """The setup of a teacher that is made only for a student's sake."""
    if all(map(is_frozen, member_names(teachers))):
        return setup.on_same_split(most_scored=MOST_SCORED_BY_FROZEN)
    return setup


def teach(setup: Setup, recipe: Recipe, teachers: Sequence[str] | None, out: Path | None = None) -> Run:
    work = partial(_teach, setup, recipe.for_teachers(), member_names(teachers))
    return teaching_folder(setup, recipe, teachers, out).get_or_make(work)


def _teach(setup: Setup, recipe: Recipe, names: Sequence[str], folder: Path) -> Record:
    """Make the members that are lacking, search for the first one's weight, and join them."""
    # Every member is opened first, so that a bad one fails before the others have trained.
    frozen = {name: start_frozen(setup, name) for name in names if is_frozen(name)}
    made = {name: _open_teacher(setup, name) for name in names if name not in frozen and names_a_file(name)}
    for name in names:
        if name not in made | frozen:
            start_model(setup, recipe, name)
    made |= {name: frozen_member(setup, name, network) for name, network in frozen.items()}
    labelled = setup.labelled_only()
    members = [made.get(name) or Member.of(name, train(labelled, recipe, name)) for name in names]
    rows, alpha = None, 1 / len(members)
    if len(getattr(setup.split, setup.choosing_part)):
        rows = sweep(setup, members, SWEEP if len(members) > 1 else [1.0], "logits", setup.choosing_part)
        alpha = best_alpha(rows, setup.protocol)
    ensemble = join(labelled, members, alpha, "logits")
    setup.write_circumstances(folder)
    setup.save(ensemble, folder / MODEL_NAME)
    return setup.record(
        mixed_logits(members, "test", alpha, "logits"),
        "teacher",
        protocol=ensemble.card.protocol,
        training_seconds=sum(member.seconds for member in members),
        members=tuple(replace(each.record(setup), name=each.name) for each in members),
        sweep=rows,
        alpha=alpha,
    )


def teaching_folder(
    setup: Setup, recipe: Recipe, teachers: Sequence[str] | None, out: Path | None = None
) -> RunFolder:
    names = member_names(teachers)
    others = [name for name in names if not is_frozen(name)]
    if not others:
        identity = setup.fitting_identity()
    else:
        identity = (setup if len(others) < len(names) else setup.labelled_only()).identity(
            recipe.for_teachers()
        )
    identity |= {"teachers": member_identities(names)}
    if any(is_delicate(setup, recipe, name) for name in others if not names_a_file(name)):
        identity |= {"delicate_rate": recipe.delicate_rate}
    return setup.run_folder(f"teach-{setup.data.name}", identity, out)


def member_identities(teachers: Sequence[str]) -> list[str]:
    return [
        FROZEN + full_name(name.removeprefix(FROZEN)) if is_frozen(name) else model_identity(name)
        for name in member_names(teachers)
    ]


def member_names(teachers: Sequence[str] | None) -> list[str]:
    names = [
        member
        for name in (["teacher"] if teachers is None else teachers)
        for member in TEACHERS.get(name, [name])
    ]
    if not names:
        raise RsfastError("--teachers names no model. Give one or more, such as b3,b0,r18,mbv2.")
    return names


def _open_teacher(setup: Setup, path: str) -> Member:
    model = open_for(setup, path)
    if model.card.classes != setup.data.classes:
        differing = sorted({*model.card.classes} ^ {*setup.data.classes})
        raise RsfastError(
            f"{path} and '{setup.data.name}' differ in their classes ({', '.join(differing) or 'order'}). "
            f"Fit it to this dataset first, with `rsfast train --model {path}`."
        )
    if model.card.scaling != setup.scaling:
        remedy = "Use the split that it was trained with"
        if model.lineage:
            remedy = "A two-speed model scales by its first quarter, and so teaches only on 8-bit data"
        elif len(model.networks) == 1:
            remedy += f", or fit it to this one first, with `rsfast train --model {path}`"
        raise RsfastError(f"{path} scales its pixels by other images than this run trains on. {remedy}.")
    return Member(path, model, held_out_logits(setup, model))
