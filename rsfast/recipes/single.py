"""Training one model through the stages of a recipe, with or without a teacher."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rsfast.inference.evaluation import frozen_logits
from rsfast.inference.metrics import score
from rsfast.models.classifier import Classifier
from rsfast.models.model_file import MODEL_NAME
from rsfast.models.network import Network
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.runs import CHECKPOINTS, CURVES, TENSORBOARD, Order, Run, write_curve
from rsfast.recipes.scoring import LOGITS, LOGITS_NAME, BestEpoch, held_out_logits, validation_points
from rsfast.recipes.start import model_identity, start_model
from rsfast.recipes.study import Study
from rsfast.recipes.teaching import Teacher
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.training.checkpoint import Curve
from rsfast.training.loop import train_stage
from rsfast.training.settings import Stage
from rsfast.training.step import Step, Teaching

LEAST_EARLY_SIDE = 64  # px: as far as `early_zoom` shrinks


def train(
    study: Study, recipe: Recipe, model: str, out: Path | None = None, teacher: Run | None = None
) -> Run:
    def work(folder: Path) -> dict[str, Any]:
        start = start_model(study, recipe, model).to(study.runtime.device)
        taught_by = Teacher(study, teacher) if teacher else None
        return _Training(study, recipe, Path(model).name, start, taught_by, folder)()

    return training_order(study, recipe, model, out, teacher).fill(work)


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
    return study.order(label, settings, out)


@dataclass
class _Training:
    study: Study
    recipe: Recipe
    name: str
    model: Classifier
    teacher: Teacher | None
    folder: Path
    metrics: dict[str, Any] = field(default_factory=dict)

    def __call__(self) -> dict[str, Any]:
        study, model = self.study, self.model
        networks = list(model.networks)
        if self.teacher:
            model.card = model.card.having_seen(self.teacher.model.card)
            networks += self.teacher.model.networks
        stages = [_accepted(stage, networks) for stage in study.stages(self.recipe)]
        judge = partial(score, labels=study.labels("test"), classes=study.data.classes)
        curve, tests = [], []
        for number, stage in enumerate(stages, start=1):
            curve += [{"step": number} | row for row in self._fit(stage, number, len(stages))]
            if number < len(stages):
                tests.append(
                    judge(frozen_logits(model, study.loader, study.split.test, study.runtime))["test"]
                )

        study.runtime.ranks.once(write_curve, self.folder / CURVES, curve)
        logits = held_out_logits(study, model)
        if not logits["test"].isfinite().all():
            raise RsfastError(
                f"Training {self.name} diverged: its logits are not finite. Try a lower --set learning_rate."
            )
        study.save(model, self.folder / MODEL_NAME)
        study.runtime.ranks.once(LOGITS.write, self.folder / LOGITS_NAME, logits, {})
        evaluation = judge(logits["test"])
        if tests:
            numbered = enumerate([*tests, evaluation["test"]], start=1)
            self.metrics["stages"] = [{"name": f"step {number}", "test": test} for number, test in numbered]
        seconds = sum(row["seconds"] for row in curve)
        return {"protocol": model.card.protocol, **self.metrics, "training_seconds": seconds, **evaluation}

    def _fit(self, stage: Stage, number: int, stages: int) -> Curve:
        study, teacher = self.study, self.teacher
        title = f"{'Distilling into' if teacher else 'Training'} {self.name}"
        if stages > 1:
            title += f", step {number}"
        note(f"{title}: {stage.epochs} epochs over {len(study.split.train):,} images, in {self.folder}")
        feed = study.feed(stage, number - 1)
        teaching = Teaching(teacher.logits(stage, feed), self.recipe.distillation) if teacher else None
        step = Step(self.model.networks[0], feed, stage, study.runtime, teaching)
        study.record(self.folder, step)
        checkpoint = self.folder / CHECKPOINTS / f"step-{number}.safetensors"
        best = None
        if number == stages and self.recipe.best_epoch and study.protocol == "paper":
            best = BestEpoch(study, self.model, checkpoint)
        scores = best or partial(validation_points, study, self.model, stage.epochs)
        curve = train_stage(step, checkpoint, title, partial(self._after_epoch, scores, number))
        if best:
            self.metrics["best_epoch"] = best.restore()
        if teacher and teaching:
            about_logits = teaching.logits.route | {"stored_epochs": teaching.logits.stored_epochs}
            self.metrics["teacher"] = teacher.run.summary() | about_logits
        return curve

    def _after_epoch(
        self, scores: Callable[[int], dict[str, float]], number: int, row: dict[str, Any]
    ) -> None:
        row |= scores(row["epoch"])
        if self.study.tensorboard:
            self.study.runtime.ranks.once(_log, self.folder / TENSORBOARD / f"step-{number}", row)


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
