"""bf16 for frozen models, only where real images show that it gives fp32's labels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from rsfast.inference.frozen import BatchShape, Frozen, freeze, freeze_for_scoring
from rsfast.inference.turns import VIEWS, with_turns
from rsfast.models.classifier import Classifier
from rsfast.runtime.device import DTYPES, Precision, Runtime, has_bf16
from rsfast.runtime.errors import RsfastError

LEAST_AGREEMENT = 0.995
TRIAL_IMAGES = 512
TRIALS_IN_A_JOB = 8  # a shorter job does not repay its trial


def worth_a_trial(runtime: Runtime, images: float) -> bool:
    return has_bf16(runtime.device) and images >= TRIALS_IN_A_JOB * TRIAL_IMAGES


def trial_first(count: int) -> np.ndarray:
    """An order for `count` images, which come sorted by class, that starts with a trial from all over."""
    stride = count // TRIAL_IMAGES if count >= TRIALS_IN_A_JOB * TRIAL_IMAGES else 1
    return np.argsort(np.arange(count) % stride > 0, kind="stable")


def freeze_teacher(
    model: Classifier, runtime: Runtime, shape: BatchShape, images: float, samples: Iterable[Tensor]
) -> Frozen:
    """In bf16 if it passes a trial on `samples`, which are real batches."""
    freeze_in = partial(freeze, model, runtime, shape, images)
    if not worth_a_trial(runtime, images):
        return freeze_in("fp32")
    trial = Trial(freeze_in, freeze(model, runtime, shape, images=0))
    for batch in samples:
        trial.compare(batch)
    return trial.quick if trial.passed else trial.fallback


@dataclass(frozen=True)
class Scoring:
    """How a job's logits are computed. bf16 keeps fp32's labels, but not the confidence's last digits."""

    precision: Precision = "fp32"  # the lowest that may be used
    tta: bool = False

    def __post_init__(self) -> None:
        if self.precision not in DTYPES:
            raise RsfastError(f"Unknown precision '{self.precision}'. Choose {' or '.join(DTYPES)}.")

    @property
    def views(self) -> int:
        return VIEWS if self.tta else 1

    def freeze(self, model: Classifier, runtime: Runtime, batch_size: int, images: float) -> Frozen:
        work = images * self.views
        freeze_in = partial(freeze_for_scoring, model, runtime, batch_size, work)
        averaged = with_turns if self.tta else lambda frozen: frozen
        if self.precision == "fp32" or not worth_a_trial(runtime, images):
            return averaged(freeze_in("fp32"))
        exact = freeze(model, runtime, (batch_size, *model.card.size), images=0)
        trial = Trial(lambda precision: averaged(freeze_in(precision)), averaged(exact))
        return replace(trial.quick, forward=trial.logits)


class Trial:
    """A model in bf16 beside `exact`, its fp32 form, which must take batches of any size."""

    def __init__(self, freeze_in: Callable[[Precision], Frozen], exact: Frozen) -> None:
        self._freeze_in, self._exact = freeze_in, exact
        self.quick = freeze_in("bf16")
        self._compared = self._agreed = 0
        self._worst_error = 0.0  # in the lead of the likeliest class over the next

    @cached_property
    def fallback(self) -> Frozen:
        return self._freeze_in("fp32")

    @property
    def passed(self) -> bool:
        return self._agreed >= LEAST_AGREEMENT * self._compared

    def compare(self, images: Tensor) -> Tensor:
        """Put `images` to both forms, and return the exact logits."""
        quick, exact = self.quick(images), self._exact(images)
        self._compared += len(images)
        self._agreed += int((quick.argmax(1) == exact.argmax(1)).sum())
        self._note_error(quick, exact)
        return exact

    def logits(self, images: Tensor) -> Tensor:
        """A job's first images are its trial. After that, fp32 still decides every close call."""
        if self._compared < TRIAL_IMAGES:
            return self.compare(images)
        if not self.passed:
            return self.fallback(images)
        logits = self.quick(images)
        close = _lead(logits.topk(2).values) <= 2 * self._worst_error
        if close.any():
            with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # no tuning for each new count
                exact = self._exact(images[close])
            self._note_error(logits[close], exact)
            logits[close] = exact
        return logits

    def _note_error(self, quick: Tensor, exact: Tensor) -> None:
        errors = _lead((quick - exact).gather(1, exact.topk(2).indices)).abs()
        self._worst_error = max(self._worst_error, float(torch.nan_to_num(errors, torch.inf).max()))


def _lead(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]
