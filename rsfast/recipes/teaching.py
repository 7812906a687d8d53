"""A finished teacher run, as its students meet it."""

from dataclasses import dataclass
from functools import cached_property, partial

from rsfast.inference.evaluation import plain_batches
from rsfast.inference.frozen import BatchShape, Frozen, freeze, is_large_job
from rsfast.inference.precision import lowest_that_agrees, precision_to_try, trial_sample
from rsfast.models.classifier import Classifier
from rsfast.models.model_file import read_model
from rsfast.recipes.runs import Run, digest, file_digest
from rsfast.recipes.study import Study
from rsfast.training.feed import Feed
from rsfast.training.settings import Stage
from rsfast.training.teacher_logits import TeacherLogits


@dataclass(frozen=True)
class Teacher:
    study: Study
    run: Run

    @cached_property
    def model(self) -> Classifier:
        return read_model(self.run.model)

    def logits(self, stage: Stage, feed: Feed) -> TeacherLogits:
        study, runtime = self.study, self.study.runtime
        shape = feed.batch_size // runtime.ranks.count, *stage.chain.output_size(*self.model.card.size)
        images = stage.epochs * feed.steps * shape[0]
        route = is_large_job(self.model, runtime, images), bool(precision_to_try(runtime, images))
        # Besides the weights, all that chooses the engine and the precision, or changes their rounding.
        arithmetic = study.data_identity(), runtime.describe(), route
        folder = study.home / "teacher-logits" / digest([file_digest(self.run.model), *arithmetic])[:16]
        return TeacherLogits(partial(self._freeze, shape, images), feed, runtime, folder)

    def _freeze(self, shape: BatchShape, images: int) -> Frozen:
        study, (batch_size, height, width) = self.study, shape
        freeze_in = partial(freeze, self.model, study.runtime, shape, images)
        if not (half := precision_to_try(study.runtime, images)):
            return freeze_in("fp32")
        batches = plain_batches(study.loader, trial_sample(study.split.train), study.scaling, batch_size)
        return lowest_that_agrees(freeze_in, half, (batch[..., :height, :width] for batch in batches))
