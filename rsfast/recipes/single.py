"""Training one model through the stages of a recipe, with or without a teacher."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from rsfast.inference.evaluation import frozen_logits, plain_batches
from rsfast.inference.frozen import freeze_at_least_precision
from rsfast.inference.metrics import score
from rsfast.models.classifier import Classifier
from rsfast.models.model_file import MODEL_NAME, read_model, save_model
from rsfast.models.network import Network
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.runs import CHECKPOINTS, CURVES, Order, Run, write_curve
from rsfast.recipes.scoring import LOGITS, LOGITS_NAME, BestEpoch, held_out_logits, validation_points
from rsfast.recipes.start import model_identity, start_model
from rsfast.recipes.study import Study
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.training.checkpoint import Curve
from rsfast.training.loop import fit
from rsfast.training.objectives import Teaching
from rsfast.training.settings import Stage
from rsfast.training.step import Step

IMAGES_TO_CHECK_PRECISION = 512


def train(
    study: Study, recipe: Recipe, model: str, out: Path | None = None, teacher: Run | None = None
) -> Run:
    return training_order(study, recipe, model, out, teacher).fill(
        partial(_train, study, recipe, model, teacher)
    )


def training_order(
    study: Study, recipe: Recipe, model: str, out: Path | None = None, teacher: Run | None = None
) -> Order:
    settings = study.identity(recipe) | {"model": model_identity(model)}
    if teacher:
        settings |= {
            "teacher": model_identity(str(teacher.model)),
            "distillation": asdict(recipe.distillation),
        }
    label = f"{'distill' if teacher else 'train'}-{Path(model).stem}-{study.data.name}"
    return Order.named(study.home, label, settings, out)


def _train(study: Study, recipe: Recipe, name: str, teacher: Run | None, folder: Path) -> dict[str, Any]:
    model = start_model(study, recipe, name).to(study.runtime.device)
    network, classes = model.networks[0], study.data.classes
    teacher_model = read_model(teacher.model) if teacher else None
    if teacher_model:
        model.card = model.card.having_seen(teacher_model.card)
    study.record(folder, study.runtime.for_training(model))
    networks = [network, *(teacher_model.networks if teacher_model else [])]
    stages = [_with_accepted_crop(stage, networks) for stage in study.stages(recipe)]
    metrics: dict[str, Any] = {"protocol": model.card.protocol}
    curve: Curve = []
    earlier_scores = []
    for number, stage in enumerate(stages, start=1):
        title = f"{'Distilling into' if teacher else 'Training'} {Path(name).name}"
        if len(stages) > 1:
            title += f", step {number}"
        note(f"{title}: {stage.epochs} epochs over {len(study.split.train):,} images, in {folder}")
        teaching = None
        if teacher and teacher_model:
            teaching = _teaching(study, recipe, stage, teacher_model)
            metrics["teacher"] = teacher.summary() | teaching.teacher.route()
        step = Step(network, study.feed(stage, number - 1), stage, study.runtime, teaching)
        checkpoint = folder / CHECKPOINTS / f"step-{number}.safetensors"
        if stage is stages[-1] and recipe.best_epoch and study.protocol == "paper":
            best = BestEpoch(study, model, checkpoint.with_stem("best"))
            rows = fit(step, checkpoint, title, best)
            metrics["best_epoch"] = best.restore()
        else:
            rows = fit(step, checkpoint, title, partial(validation_points, study, model, stage.epochs))
        curve += [{"step": number} | row for row in rows]
        if stage is not stages[-1]:
            test_logits = frozen_logits(model, study.loader, study.split.test, study.runtime)
            earlier_scores.append(score(test_logits, study.labels("test"), classes)["test"])

    write_curve(folder / CURVES, curve)
    logits = held_out_logits(study, model)
    if not logits["test"].isfinite().all():
        raise RsfastError(
            f"Training {name} diverged: its logits are not finite. Try a lower --set learning_rate."
        )
    save_model(model, folder / MODEL_NAME)
    LOGITS.write(folder / LOGITS_NAME, logits, {})
    evaluation = score(logits["test"], study.labels("test"), classes)
    if earlier_scores:
        tests = enumerate([*earlier_scores, evaluation["test"]], start=1)
        metrics["stages"] = [{"name": f"step {number}", "test": test} for number, test in tests]
    return metrics | {"training_seconds": sum(row["seconds"] for row in curve), **evaluation}


def _with_accepted_crop(stage: Stage, networks: list[Network]) -> Stage:
    """On small imagery the crop grows, a pixel at a time, to the least size that the networks take."""
    chain, size = stage.chain, networks[0].image_size
    while chain.crop and not all(network.accepts(*chain.output_size(*size)) for network in networks):
        chain = replace(chain, crop=min(1.0, chain.crop + 1 / min(size)))
    return replace(stage, chain=chain)


def _teaching(study: Study, recipe: Recipe, stage: Stage, teacher: Classifier) -> Teaching:
    train = study.split.train
    batch_size, size = min(stage.batch_size, len(train)), stage.chain.output_size(*teacher.card.size)
    sample = train[:: max(1, len(train) // IMAGES_TO_CHECK_PRECISION)]
    samples = (
        batch[..., : size[0], : size[1]]
        for batch in plain_batches(study.loader, sample, study.scaling, batch_size)
    )
    frozen = freeze_at_least_precision(
        teacher, study.runtime, (batch_size, *size), stage.epochs * len(train), samples
    )
    return Teaching(frozen, recipe.distillation)
