"""Whatever gives a student soft targets."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from rsfast.inference.engine import Engine, Route
from rsfast.inference.precision import precision_to_try
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import note
from rsfast.runtime.device import Precision, Runtime
from rsfast.runtime.errors import DamagedFileError, RsfastError
from rsfast.runtime.files import digest
from rsfast.runtime.tensor_files import TensorFormat
from rsfast.training.sampler import Sampler
from rsfast.training.settings import Distillation

FORMAT = TensorFormat("teacher logits", version=1, if_damaged="Delete it.")

# From a step's augmented images, and its number in the epoch as a tensor of one value, to logits.
SoftTargets = Callable[[Tensor, Tensor], Tensor]


class Teacher(Protocol):
    """It is given images in 0..1, and resizes and normalises them for itself."""

    settings: Distillation
    about_route: dict[str, Any]
    stored_epochs: int

    def epoch(self, number: int) -> AbstractContextManager[SoftTargets]:
        """The function becomes part of the step's CUDA graph, which is kept while the functions are equal."""


class TileTeacher:
    """Has looked at each tile once, as it is stored, and says the same of all its augmented views."""

    def __init__(self, logits: Tensor, settings: Distillation, sampler: Sampler, runtime: Runtime) -> None:
        """`logits` has a row for each image of the sampler's dataset."""
        self.settings, self._sampler, self._confidences = settings, sampler, sampler.task.confidences(logits)
        self._logits = torch.zeros(sampler.steps, sampler.batch_size, logits.shape[1], device=runtime.device)
        self.about_route: dict[str, Any] = {}
        self.stored_epochs = 0

    @contextmanager
    def epoch(self, number: int) -> Iterator[SoftTargets]:
        self._logits.copy_(self._sampler.mixed(self._confidences, number).clamp_min(1e-30).log())
        self.stored_epochs += 1
        yield self._stored

    def _stored(self, images: Tensor, step: Tensor) -> Tensor:
        return self._logits.index_select(0, step)[0]


class FrozenTeacher:
    """A trained model. Its logits are computed once, and stored under `store` for every later student.

    Live logits are rounded to fp16 like stored ones, so a run is the same whichever it is given.
    """

    def __init__(
        self,
        model: Classifier,
        settings: Distillation,
        sampler: Sampler,
        epochs: int,
        runtime: Runtime,
        store: Path | None = None,
        precision: Precision | None = None,
    ) -> None:
        """`store` is named after the model. Without a `precision`, a trial chooses one."""
        batch_size, _, height, width = runtime.ranks.shard(sampler.blank_batch()).shape
        self.settings, self._sampler, self._ranks, self._precision = (
            settings,
            sampler,
            runtime.ranks,
            precision,
        )
        self._engine = Engine(model, replace(runtime, graphs=False), batch_size, (height, width))
        self._images = epochs * sampler.steps * batch_size
        # Besides the weights, all that chooses the route and the precision, or changes their rounding.
        route = self._engine.is_large_job(self._images), precision_to_try(runtime, self._images)
        self._folder = store and store.with_name(digest([store.name, runtime.describe(), route])[:16])
        shape = sampler.steps, sampler.batch_size, len(model.card.classes)
        self._logits = torch.zeros(shape, dtype=torch.float16, device=runtime.device)  # of one epoch
        self.about_route: dict[str, Any] = {}
        self.stored_epochs = 0

    @contextmanager
    def epoch(self, number: int) -> Iterator[SoftTargets]:
        path = self._folder and self._folder / f"{self._sampler.fingerprint(number)}.safetensors"
        if path and (found := self._ranks.on_rank_zero(_read, path)):
            tensors, self.about_route = found
            self._logits.copy_(tensors["logits"])
            self.stored_epochs += 1
            yield self._stored
            return
        self.about_route = self._route.describe()  # which prepares the route, as no graph could
        yield self._live
        try:
            if path:
                self._ranks.on_rank_zero(FORMAT.write, path, {"logits": self._logits}, self.about_route)
        except (RsfastError, OSError) as error:  # the store only saves time, and must cost no epoch
            note(f"The teacher's logits are not being stored. {error}")
            self._folder = None

    @cached_property
    def _route(self) -> Route:
        engine, sample = self._engine, self._sampler.plain_sample(self._engine.batch_size)
        return engine.route(self._images, self._precision or engine.lowest_precision(self._images, sample))

    def _stored(self, images: Tensor, step: Tensor) -> Tensor:
        return self._logits.index_select(0, step)[0].float()

    def _live(self, images: Tensor, step: Tensor) -> Tensor:
        logits = self._ranks.all_gather(self._route(self._ranks.shard(images)))
        self._logits.index_copy_(0, step, logits.half()[None])
        return self._stored(images, step)


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    try:
        return FORMAT.read(path) if path.exists() else None
    except DamagedFileError:
        return None  # the teacher makes them again
