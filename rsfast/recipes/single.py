"""Training one model, with or without a teacher."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from rsfast.inference.evaluation import frozen_logits, logits_of, plain_batches
from rsfast.inference.frozen import batch_size_for, freeze_at_least_precision
from rsfast.inference.metrics import accuracy, log_loss, score
from rsfast.models.classifier import Classifier
from rsfast.models.model_file import MODEL_NAME, read_model, save_model
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.runs import CHECKPOINTS, Run, run_folder, run_once, write_curve
from rsfast.recipes.start import model_identity, start_model
from rsfast.recipes.study import Study
from rsfast.runtime.console import note
from rsfast.runtime.tensor_files import TensorFormat
from rsfast.training.checkpoint import Curve
from rsfast.training.loop import fit
from rsfast.training.objectives import Teaching
from rsfast.training.step import Step

LOGITS_NAME = "logits.safetensors"
LOGITS = TensorFormat("logits", version=1, if_damaged="Delete its run folder to train that model again.")
VALIDATIONS_PER_STAGE = 10
IMAGES_TO_CHECK_PRECISION = 512


def train(
    study: Study, recipe: Recipe, model: str, out: Path | None = None, teacher: Run | None = None
) -> Run:
    settings = study.identity() | {"model": model_identity(model), "recipe": recipe.training_identity()}
    if teacher:
        settings |= {
            "teacher": model_identity(str(teacher.model)),
            "distillation": asdict(recipe.distillation),
        }
    label = f"{'distill' if teacher else 'train'}-{Path(model).stem}-{study.data.name}"
    return run_once(
        out or run_folder(study.home, label, settings),
        settings,
        lambda folder: _train(study, recipe, model, teacher, folder),
    )


def _train(study: Study, recipe: Recipe, name: str, teacher: Run | None, folder: Path) -> dict[str, Any]:
    model = start_model(study, recipe, name)
    teaching, metrics = None, {}
    if teacher:
        teacher_model = read_model(teacher.model)
        model.card = model.card.having_seen(teacher_model.card)
        teaching, route = _teaching(study, recipe, teacher_model)
        metrics["teacher"] = teacher.summary() | route
    study.record(folder)
    title = f"{'Distilling into' if teacher else 'Training'} {Path(name).name}"
    note(f"{title}: {recipe.stage.epochs} epochs over {len(study.split.train):,} images, in {folder}")
    step = Step(model.networks[0].train(), study.feed(recipe.stage), recipe.stage, study.runtime, teaching)
    model.to(study.runtime.device)
    curve = fit(
        step,
        folder / CHECKPOINTS / "stage-1.safetensors",
        title,
        _Validation(study, model, recipe.stage.epochs),
    )
    write_curve(folder / "curves.csv", curve)
    return metrics | _finish(study, model, curve, folder)


def _teaching(study: Study, recipe: Recipe, teacher: Classifier) -> tuple[Teaching, dict[str, str]]:
    train = study.split.train
    batch_size = min(recipe.stage.batch_size, len(train))
    sample = train[:: max(1, len(train) // IMAGES_TO_CHECK_PRECISION)]
    samples = plain_batches(study.loader, sample, study.scaling, batch_size)
    frozen = freeze_at_least_precision(
        teacher, study.runtime, batch_size, recipe.stage.epochs * len(train), samples
    )
    return Teaching(frozen, recipe.distillation), {"engine": frozen.engine, "precision": frozen.precision}


@dataclass(frozen=True)
class _Validation:
    """Points for the curves. Nothing is chosen by them."""

    study: Study
    model: Classifier
    epochs: int

    def __call__(self, epoch: int) -> dict[str, float]:
        study, indices = self.study, self.study.split.validation
        if len(indices) == 0 or (self.epochs - epoch) % max(1, self.epochs // VALIDATIONS_PER_STAGE):
            return {}
        batch_size = batch_size_for(self.model, study.runtime, len(indices))
        batches = plain_batches(study.loader, indices, study.scaling, batch_size)
        with study.runtime.autocast():
            logits = logits_of(self.model.eval(), batches, len(indices))
        labels = study.data.labels[indices]
        return {"validation_oa": accuracy(logits, labels), "validation_loss": log_loss(logits, labels)}


def _finish(study: Study, model: Classifier, curve: Curve, folder: Path) -> dict[str, Any]:
    save_model(model, folder / MODEL_NAME)
    logits = held_out_logits(study, model)
    LOGITS.write(folder / LOGITS_NAME, logits, {})
    evaluation = score(logits["test"], study.data.labels[study.split.test], study.data.classes)
    training_seconds = sum(row["seconds"] for row in curve)
    return {"protocol": model.card.protocol, "training_seconds": training_seconds, **evaluation}


def held_out_logits(study: Study, model: Classifier) -> dict[str, Tensor]:
    """Kept beside each model, so that one pass serves every ensemble that it joins."""
    parts = {"validation": study.split.validation, "test": study.split.test}
    return {
        name: frozen_logits(model, study.loader, indices, study.runtime)
        for name, indices in parts.items()
        if len(indices)
    }
