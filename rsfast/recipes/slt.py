"""SLT distillation: a weighted ensemble of CNNs teaches a small student on the same augmented batches."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rsfast.inference.metrics import score
from rsfast.models.model_file import MODEL_NAME, names_a_file
from rsfast.models.names import TEACHERS
from rsfast.recipes.ensembles import SWEEP, Member, best_alpha, join, mixed_logits, sweep
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.runs import Order, Run, digest
from rsfast.recipes.scoring import held_out_logits
from rsfast.recipes.single import train
from rsfast.recipes.start import model_identity, open_for, start_model
from rsfast.recipes.study import Study
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import read_json, write_json


def teach(study: Study, recipe: Recipe, teachers: Sequence[str] | None, out: Path | None = None) -> Run:
    """Train the members that are lacking and search for alpha."""
    work = partial(_teach, study, recipe.for_teachers(), member_names(teachers))
    return teaching_order(study, recipe, teachers, out).fill(work)


def teaching_order(
    study: Study, recipe: Recipe, teachers: Sequence[str] | None, out: Path | None = None
) -> Order:
    members = list(map(model_identity, member_names(teachers)))
    settings = study.identity(recipe.for_teachers()) | {"teachers": members}
    return study.order(f"teach-{study.data.name}", settings, out)


def distill(
    study: Study, recipe: Recipe, student: str, teachers: Sequence[str] | None, out: Path | None = None
) -> Run:
    if teacher := _last_taught(study, recipe, teachers):
        note(f"Using the teachers that `teach` last made for this data, split and recipe: {teacher.path}")
    else:
        start_model(study, recipe, student)  # so that a bad student fails before the teachers train
        teacher = teach(study, recipe, teachers)
    return train(study, recipe, student, out, teacher)


def remember_teachers(study: Study, recipe: str, run: Run) -> None:
    """Offer `run` to later students, whatever their epochs, seed or other settings."""
    path = _taught_list(study, recipe)
    earlier = read_json(path) if path.exists() else []
    study.runtime.ranks.once(write_json, path, list(dict.fromkeys([str(run.path), *earlier])))


def _taught_list(study: Study, recipe: str) -> Path:
    return study.home / "teachers" / f"{digest([study.data_identity(), recipe])[:16]}.json"


def _last_taught(study: Study, recipe: Recipe, teachers: Sequence[str] | None) -> Run | None:
    path = _taught_list(study, recipe.name)
    wanted = study.data_identity()
    if teachers is not None:
        wanted["teachers"] = list(map(model_identity, member_names(teachers)))
    if study.pretrained:
        wanted["pretrained"] = True
    for folder in map(Path, read_json(path) if path.exists() else []):
        run = Run.find(study.home / "runs" / folder.name) or Run.find(folder)  # the home may have moved
        if not run:
            note(f"The teachers that `teach` made in {folder} are gone.")
        elif wanted.items() <= run.settings().items():
            return run
    return None


def member_names(teachers: Sequence[str] | None) -> list[str]:
    names = [
        member
        for name in (["teacher"] if teachers is None else teachers)
        for member in TEACHERS.get(name, [name])
    ]
    if not names:
        raise RsfastError("--teachers names no model. Give one or more, such as b3,b0,r18,mbv2.")
    return names


def _teach(study: Study, recipe: Recipe, names: Sequence[str], folder: Path) -> dict[str, Any]:
    # Every member is opened first, so that a bad one fails before the others have trained.
    opened = {name: _open_teacher(study, name) for name in names if names_a_file(name)}
    for name in names:
        if name not in opened:
            start_model(study, recipe, name)
    members = [opened.get(name) or Member.of(name, train(study, recipe, name)) for name in names]
    rows = sweep(study, members, SWEEP if len(members) > 1 else [1.0], "logits", study.choosing_part)
    alpha = best_alpha(rows, study.protocol)
    ensemble = join(study, members, alpha, "logits")
    study.record(folder)
    study.save(ensemble, folder / MODEL_NAME)
    labels = study.labels("test")
    return {
        "protocol": ensemble.card.protocol,
        "alpha": alpha,
        "sweep": rows,
        "members": [{"name": each.name, **each.report(study)} for each in members],
        "training_seconds": sum(member.seconds for member in members),
        **score(mixed_logits(members, "test", alpha, "logits"), labels, study.data.classes),
    }


def _open_teacher(study: Study, path: str) -> Member:
    model = open_for(study, path)
    if model.card.classes != study.data.classes:
        differing = sorted({*model.card.classes} ^ {*study.data.classes})
        raise RsfastError(
            f"{path} and '{study.data.name}' differ in their classes ({', '.join(differing) or 'order'}). "
            f"Fit it to this dataset first, with `rsfast train --model {path}`."
        )
    if model.card.scaling != study.scaling:
        remedy = "Use the split that it was trained with"
        if model.lineage:
            remedy = "A two-speed model scales by its first quarter, and so teaches only on 8-bit data"
        elif len(model.networks) == 1:
            remedy += f", or fit it to this one first, with `rsfast train --model {path}`"
        raise RsfastError(f"{path} scales its pixels by other images than this run trains on. {remedy}.")
    return Member(path, model, held_out_logits(study, model))
