"""SLT distillation: a weighted ensemble of CNNs teaches a small student on the same augmented batches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rsfast.models.model_file import MODEL_NAME, names_a_file
from rsfast.models.names import TEACHERS
from rsfast.recipes.ensembles import SWEEP, Member, best_alpha, join, mixed_logits, sweep
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.scoring import held_out_logits
from rsfast.recipes.setup import Setup
from rsfast.recipes.single import train
from rsfast.recipes.start import is_delicate, model_identity, open_for, start_model
from rsfast.recipes.taught import is_trained_enough, last_taught
from rsfast.runs.folder import Run, RunFolder
from rsfast.runs.record import Record
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError


def distill(
    setup: Setup, recipe: Recipe, student: str, teachers: Sequence[str] | None, out: Path | None = None
) -> Run:
    """Find or train the teachers, and then train the student on their logits."""
    teacher = last_taught(setup, recipe, None if teachers is None else member_names(teachers))
    if teacher and not is_trained_enough(setup, recipe, teacher):
        note(f"The teachers in {teacher.path} had fewer epochs than this job gives, so they train again.")
        teachers = teachers or [str(member.name) for member in teacher.record.members]
        teacher = None
    if teacher:
        note(f"Using the teachers that `teach` last made for this data, split and recipe: {teacher.path}")
    else:
        start_model(setup, recipe, student)  # so that a bad student fails before the teachers train
        teacher = teach(setup, recipe, teachers)
    return train(setup, recipe, student, out, teacher)


def teach(setup: Setup, recipe: Recipe, teachers: Sequence[str] | None, out: Path | None = None) -> Run:
    work = partial(_teach, setup, recipe.for_teachers(), member_names(teachers))
    return teaching_folder(setup, recipe, teachers, out).get_or_make(work)


def _teach(setup: Setup, recipe: Recipe, names: Sequence[str], folder: Path) -> Record:
    """Train the members that are lacking, search for the first one's weight, and join them."""
    # Every member is opened first, so that a bad one fails before the others have trained.
    opened = {name: _open_teacher(setup, name) for name in names if names_a_file(name)}
    for name in names:
        if name not in opened:
            start_model(setup, recipe, name)
    members = [opened.get(name) or Member.of(name, train(setup, recipe, name)) for name in names]
    rows = sweep(setup, members, SWEEP if len(members) > 1 else [1.0], "logits", setup.choosing_part)
    alpha = best_alpha(rows, setup.protocol)
    ensemble = join(setup, members, alpha, "logits")
    setup.write_circumstances(folder)
    setup.save(ensemble, folder / MODEL_NAME)
    return Record(
        **setup.test_scores(mixed_logits(members, "test", alpha, "logits")),
        protocol=ensemble.card.protocol,
        training_seconds=sum(member.seconds for member in members),
        members=tuple(replace(each.record(setup), name=each.name) for each in members),
        sweep=rows,
        alpha=alpha,
    )


def teaching_folder(
    setup: Setup, recipe: Recipe, teachers: Sequence[str] | None, out: Path | None = None
) -> RunFolder:
    members = list(map(model_identity, member_names(teachers)))
    identity = setup.identity(recipe.for_teachers()) | {"teachers": members}
    if any(is_delicate(setup, recipe, name) for name in member_names(teachers) if not names_a_file(name)):
        identity |= {"delicate_rate": recipe.delicate_rate}
    return setup.run_folder(f"teach-{setup.data.name}", identity, out)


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
