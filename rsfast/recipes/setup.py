"""What all the models of one job share: data, split, scaling, protocol, seed and machine."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
from torch import Tensor

from rsfast.augment.chain import Chain
from rsfast.data.dataset import Dataset
from rsfast.data.loaders import Loader, open_loader
from rsfast.data.scaling import fit_scaling
from rsfast.data.splits import Split, make_split
from rsfast.imagery.units import Scaling
from rsfast.models.classifier import Card, Classifier, Protocol
from rsfast.models.metrics import Evaluation
from rsfast.models.model_file import save_model
from rsfast.models.tasks import SingleLabel, Task
from rsfast.recipes.recipe import BUDGET_FIELDS, Recipe
from rsfast.runs.folder import ENVIRONMENT, SPLIT, RunFolder
from rsfast.runs.identity import Identity
from rsfast.runtime import files
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError, require
from rsfast.runtime.files import digest
from rsfast.training.sampler import Sampler
from rsfast.training.settings import Stage
from rsfast.training.step import Step

VALIDATION_SHARE = {"honest": 0.1, "paper": 0.0}


@dataclass(frozen=True)
class Setup:
    data: Dataset
    runtime: Runtime
    train_ratio: float | None = None
    split_seed: int = 0
    split_lists: Path | None = None
    protocol: Protocol = "honest"
    seed: int = 0
    loader_kind: str = "native"
    pretrained: bool = True
    tensorboard: bool = False
    home: Path = field(default_factory=files.home)
    fixed_split: Split | None = None
    fixed_scaling: Scaling | None = None
    # `replace` shares this between setups, and so one copy of the data on the GPU.
    _loaders: dict[str, Loader] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.protocol not in get_args(Protocol):
            raise RsfastError(f"Unknown protocol '{self.protocol}'. Choose honest or paper.")
        if min(self.seed, self.split_seed) < 0:
            raise RsfastError("Seeds must be 0 or more.")
        if self.tensorboard:
            require("torch.utils.tensorboard", "tensorboard")

    @cached_property
    def split(self) -> Split:
        share = VALIDATION_SHARE[self.protocol]
        return self.fixed_split or make_split(
            self.data, self.train_ratio, self.split_seed, share, self.split_lists
        )

    @cached_property
    def scaling(self) -> Scaling:
        return self.fixed_scaling or fit_scaling(self.data, self.split.train)

    @property
    def task(self) -> Task:
        return SingleLabel(self.data.classes)

    @property
    def loader(self) -> Loader:
        if (key := self.data.content_hash) not in self._loaders:
            self._loaders[key] = open_loader(self.data, self.loader_kind, self.runtime.device)
        return self._loaders[key]

    def close(self) -> None:
        """Let go of the loaders, each of which may hold a copy of the data on the GPU."""
        self._loaders.clear()

    @property
    def choosing_part(self) -> str:
        """The part of the split that choices are made on. The papers make theirs on the test set."""
        return "test" if self.protocol == "paper" else "validation"

    def labels(self, part: str) -> np.ndarray:
        return self.data.labels[getattr(self.split, part)]

    def hashes(self) -> dict[str, np.ndarray]:
        return {part: self.data.hashes[indices] for part, indices in vars(self.split).items()}

    def card(self) -> Card:
        data, split = self.data, self.split
        shown = np.concatenate([split.train, split.validation])
        seen = np.unique(data.hashes[shown])
        return Card(
            classes=data.classes,
            bands=data.bands,
            source_bands=data.source_bands,
            size=data.shape[:2],
            dtype=data.dtype,
            scaling=self.scaling,
            dataset=data.reference,
            protocol=self.protocol,
            dataset_hash=data.content_hash,
            seen=seen,
            tested=np.unique(data.hashes[split.test]),
            pixel_metres=data.pixel_metres,
            nodata=data.nodata,
            units=data.units,
            seen_as_stored=np.setdiff1d(data.stored_hashes[shown], seen),
        )

    def stages(self, recipe: Recipe) -> list[Stage]:
        height, width = (recipe.input_side(side, self.pretrained) for side in self.data.shape[:2])
        stages = recipe.stages(len(self.split.train), height * width * (self.runtime.device.type == "cpu"))
        return stages if self.runtime.ranks.world_size == 1 else [self._divisible(stage) for stage in stages]

    def _divisible(self, stage: Stage) -> Stage:
        """The batch is the global one, and each rank takes an equal part of it."""
        ranks, batch_size = self.runtime.ranks.world_size, min(stage.batch_size, len(self.split.train))
        if batch_size < 2 * ranks:
            raise RsfastError(
                f"A batch of {batch_size} gives each of {ranks} processes fewer than two images. "
                "Raise --batch-size, or start fewer processes."
            )
        return replace(stage, batch_size=batch_size - batch_size % ranks)

    def sampler(self, chain: Chain, batch_size: int, key: tuple[int, int], balanced: bool = False) -> Sampler:
        """`key` is the seed and the stage's number."""
        train, device = self.split.train, self.runtime.device
        return Sampler(
            self.data, self.task, self.loader, train, self.scaling, chain, batch_size, key, device, balanced
        )

    def stage_sampler(self, stage: Stage, number: int = 0) -> Sampler:
        if len(self.split.train) < 2:
            raise RsfastError("The split leaves one training image. Add images, or raise --train-ratio.")
        return self.sampler(stage.chain, stage.batch_size, (self.seed, number), stage.balance == "sampling")

    def test_scores(self, logits: Tensor) -> Evaluation:
        return self.task.evaluate(logits, self.labels("test"))

    def check_unseen(self, card: Card, name: str) -> None:
        """Refuse a model that would carry knowledge of the test images into this setup."""
        if leaked := int(card.has_seen(self.data)[self.split.test].sum()):
            raise RsfastError(
                f"{name} has seen {leaked:,} of this run's test images, so the scores would flatter. "
                "Use the --train-ratio and --split-seed that it was trained with, or another model."
            )

    def write_circumstances(self, folder: Path, step: Step | None = None) -> None:
        """Write the split, as source paths, and what the run ran on."""
        paths = self.data.paths
        split = {name: [paths[i] for i in part] for name, part in vars(self.split).items()}
        environment = self.runtime.describe() | {"loader": self.loader_kind}
        if step:
            environment |= step.runtime.describe() | {"batch_parts": step.parts}
        self.runtime.ranks.on_rank_zero(files.write_json, folder / SPLIT, split)
        self.runtime.ranks.on_rank_zero(files.write_json, folder / ENVIRONMENT, environment)

    def save(self, model: Classifier, path: Path) -> None:
        self.runtime.ranks.on_rank_zero(save_model, model, path)

    def run_folder(self, label: str, identity: Identity, out: Path | None) -> RunFolder:
        ranks = self.runtime.ranks
        return (
            RunFolder(out, identity, ranks)
            if out
            else RunFolder.under(self.home / "runs", label, identity, ranks)
        )

    def data_identity(self) -> dict[str, Any]:
        parts = [part.tolist() for part in (self.split.train, self.split.validation, self.split.test)]
        return {
            "dataset": self.data.name,
            "content": self.data.content_hash,
            "split": digest([parts, vars(self.scaling)]),
            "protocol": self.protocol,
        }

    def identity(self, *recipes: Recipe) -> Identity:
        """All that shapes what `recipes` train here, but for the architectures and any teacher."""
        first_stages = [self.stages(recipe)[0] for recipe in recipes]
        settings = {
            "seed": self.seed,
            "pretrained": self.pretrained,
            "recipes": list(recipes),
            "epochs": [stage.epochs for stage in first_stages],
            "batch_sizes": [stage.batch_size for stage in first_stages],
        }
        # Several recipes train on shares of the data, where their budgets come out otherwise.
        return Identity(self.data_identity() | settings, BUDGET_FIELDS if len(recipes) == 1 else frozenset())
