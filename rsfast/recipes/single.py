"""Training one model through the stages of a recipe, with or without a teacher."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rsfast.models.model_file import MODEL_NAME, read_model
from rsfast.models.network import Network
from rsfast.recipes.folds import fold_logits, scores_of
from rsfast.recipes.frozen import tile_logits
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.scoring import BestEpoch, calibrate_on_validation, held_out_logits, validation_points
from rsfast.recipes.setup import Setup
from rsfast.recipes.start import is_delicate, model_identity, start_model
from rsfast.runs.folder import (
    CHECKPOINTS,
    CURVES,
    LOGITS,
    LOGITS_NAME,
    TENSORBOARD,
    Run,
    RunFolder,
    write_curve,
)
from rsfast.runs.record import Record
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import digest, file_digest
from rsfast.training.calibration import calibrate
from rsfast.training.checkpoint import Curve
from rsfast.training.loop import train_stage
from rsfast.training.settings import Stage
from rsfast.training.step import Step
from rsfast.training.teachers import FrozenTeacher, Teacher, TileTeacher

LEAST_EARLY_SIDE = 64  # px: as far as `early_zoom` shrinks


def train(
    setup: Setup,
    recipe: Recipe,
    model: str,
    out: Path | None = None,
    teacher: Run | None = None,
    train_fold: Callable[[Setup], Run] | None = None,
) -> Run:
    """Under cross-validation, a student without `train_fold` takes its teacher's scores."""
    if not teacher:
        train_fold = partial(train, recipe=recipe, model=model)
    work = partial(_train, setup, recipe, model, teacher, train_fold)
    return training_folder(setup, recipe, model, out, teacher).get_or_make(work)


def training_folder(
    setup: Setup, recipe: Recipe, model: str, out: Path | None = None, teacher: Run | None = None
) -> RunFolder:
    identity = setup.identity(recipe) | {"model": model_identity(model)}
    if is_delicate(setup, recipe, model):
        identity |= {"delicate_rate": recipe.delicate_rate}
    if teacher:
        identity |= {"teacher": model_identity(str(teacher.model)), "distillation": recipe.distillation}
    label = f"{'distill' if teacher else 'train'}-{Path(model).stem}-{setup.data.name}"
    return setup.run_folder(label, identity, out)


def _train(
    setup: Setup,
    recipe: Recipe,
    name: str,
    taught_by: Run | None,
    train_fold: Callable[[Setup], Run] | None,
    folder: Path,
) -> Record:
    model, runtime = start_model(setup, recipe, name).to(setup.runtime.device), setup.runtime
    teacher_model = read_model(taught_by.model) if taught_by else None
    if teacher_model:
        model.card = model.card.having_seen(teacher_model.card)
    per_tile = tile_logits(setup, teacher_model) if teacher_model and teacher_model.has_probe else None
    teacher_model = teacher_model if per_tile is None else None  # which is needed no more
    networks = model.networks + (teacher_model.networks if teacher_model else [])
    suited = recipe.for_delicate_body() if is_delicate(setup, recipe, name) else recipe
    stages = [_accepted(stage, networks) for stage in setup.stages(suited)]
    curve, records, best_epoch = Curve(), [], None
    teacher: Teacher | None = None
    for number, stage in enumerate(stages, start=1):
        title = f"{'Distilling into' if taught_by else 'Training'} {Path(name).name}"
        title += f", step {number}" * (len(stages) > 1)
        note(f"{title}: {stage.epochs} epochs over {len(setup.learnt.indices):,} images, in {folder}")
        sampler = setup.stage_sampler(stage, number - 1)
        if per_tile is not None:
            teacher = TileTeacher(per_tile, recipe.distillation, sampler, runtime)
        elif taught_by and teacher_model:
            store = (
                setup.home / "teacher-logits" / digest([file_digest(taught_by.model), setup.data_identity()])
            )
            teacher = FrozenTeacher(teacher_model, recipe.distillation, sampler, stage.epochs, runtime, store)
        step = Step(model.networks[0], sampler, stage, runtime, teacher)
        setup.write_circumstances(folder, step)
        checkpoint = folder / CHECKPOINTS / f"step-{number}.safetensors"
        keeps_best = number == len(stages) and recipe.best_epoch and setup.protocol == "paper"
        best = BestEpoch(setup, model, checkpoint) if keeps_best else None
        scores = best or partial(validation_points, setup, model, stage.epochs)
        after_epoch = partial(_after_epoch, setup, scores, folder / TENSORBOARD / f"step-{number}")
        curve += [{"step": number} | row for row in train_stage(step, checkpoint, title, after_epoch)]
        best_epoch = best.restore() if best else None
        del step  # and its graph, before scoring asks for memory
        if recipe.calibrates and number == len(stages):
            calibrate_on_validation(setup, model)
        logits = held_out_logits(setup, model)
        records.append(Record(setup.test_scores(logits["test"])["test"], name=f"step {number}"))

    runtime.ranks.on_rank_zero(write_curve, folder / CURVES, curve)
    if not logits["test"].isfinite().all():
        raise RsfastError(f"{title} diverged: its logits are not finite. Try a lower --set learning_rate.")
    if setup.is_cross_validated and train_fold:
        logits["test"] = fold_logits(setup, folder, train_fold)
        if recipe.calibrates:
            logits["test"] *= calibrate(model.networks[0], setup.task, logits["test"], setup.labels("test"))
    if setup.is_cross_validated and taught_by and not train_fold:
        record, logits = scores_of(taught_by.record), {}
    else:
        record = setup.record(logits["test"], "student" if taught_by else "model")
    setup.save(model, folder / MODEL_NAME)
    runtime.ranks.on_rank_zero(LOGITS.write, folder / LOGITS_NAME, logits, {})
    if taught_by and teacher:
        about = replace(
            taught_by.inside_another(), **teacher.about_route, stored_epochs=teacher.stored_epochs
        )
        record = replace(record, teacher=about, unlabelled=len(setup.learnt.unlabelled))
    return replace(
        record,
        protocol=model.card.protocol,
        training_seconds=sum(row["seconds"] for row in curve),
        best_epoch=best_epoch,
        stages=tuple(records) if len(stages) > 1 and not setup.is_cross_validated else (),
    )


def _after_epoch(
    setup: Setup, scores: Callable[[int], dict[str, float]], logs: Path, row: dict[str, Any]
) -> None:
    row |= scores(row["epoch"])
    if setup.tensorboard:
        setup.runtime.ranks.on_rank_zero(_log, logs, row)


def _log(folder: Path, row: dict[str, Any]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    # purge_step hides what an interrupted run logged of the epochs that are done again.
    with SummaryWriter(folder, purge_step=row["epoch"]) as writer:
        for name in row.keys() - {"epoch"}:
            writer.add_scalar(name, row[name], row["epoch"])


def _accepted(stage: Stage, networks: list[Network]) -> Stage:
    """`stage` with no image smaller than the networks take. The first is the one that learns."""
    chain, size = stage.chain, networks[0].image_size
    while chain.crop and not all(network.accepts(*chain.output_size(*size)) for network in networks):
        chain = replace(chain, crop=min(1.0, chain.crop + 1 / min(size)))
    seen_side = min(networks[0].architecture.size) * (chain.crop or 1)
    zoom = min(1.0, max(stage.early_zoom, LEAST_EARLY_SIDE / seen_side))
    if stage.early and not networks[0].accepts(*chain.output_size(*size), zoom):
        zoom = 1.0
    return replace(stage, chain=chain, early_zoom=zoom)
