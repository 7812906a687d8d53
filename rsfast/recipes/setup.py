"""What all the models of one job share: data, split, scaling, protocol, seed and machine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from rsfast.augment.chain import Chain
from rsfast.data.dataset import Dataset
from rsfast.data.loaders import Loader, open_loader
from rsfast.data.pool import MOST_TILES, Pool, new_to, read_pool
from rsfast.data.scaling import fit_scaling
from rsfast.data.sources.tiles import Source
from rsfast.data.splits import Split, make_folds, make_split, with_few_labels
from rsfast.data.views import with_pool
from rsfast.imagery.units import Scaling
from rsfast.inference.features import Features
from rsfast.models.classifier import Card, Classifier, Protocol
from rsfast.models.metrics import Evaluation
from rsfast.models.model_file import save_model
from rsfast.models.network import Network
from rsfast.models.tasks import SingleLabel, Task
from rsfast.recipes.recipe import BUDGET_FIELDS, Recipe
from rsfast.runs.folder import ENVIRONMENT, SPLIT, RunFolder
from rsfast.runs.identity import Identity
from rsfast.runs.record import Record
from rsfast.runtime import files
from rsfast.runtime.console import note
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError, require
from rsfast.runtime.files import digest
from rsfast.training.sampler import Sampler
from rsfast.training.settings import Stage
from rsfast.training.step import Step

VALIDATION_SHARE = {"honest": 0.1, "paper": 0.0}


class Learnt(NamedTuple):
    """The images that a model learns from, as indices into `data`. It begins with all of the setup's own."""

    data: Dataset
    labelled: np.ndarray
    unlabelled: np.ndarray

    @property
    def indices(self) -> np.ndarray:
        return np.append(self.labelled, self.unlabelled)

    def unlabelled_hashes(self) -> np.ndarray:
        return np.union1d(self.data.hashes[self.unlabelled], self.data.stored_hashes[self.unlabelled])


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
    labels_per_class: int | None = None
    folds: int | None = None
    uses_unlabelled: bool = False  # the pool, and the tiles whose labels the split withholds
    pool: Pool | None = None
    most_scored: int = 0  # of the test images; 0 for all
    runs: Path | None = None  # by default in the home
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
        self.data.require_labels()
        if self.labels_per_class is not None and self.labels_per_class < 1:
            raise RsfastError(f"--labels-per-class must be 1 or more, not {self.labels_per_class}.")
        if self.folds is not None and (self.folds < 2 or self.train_ratio not in (None, 1)):
            raise RsfastError("--folds takes 2 or more, and uses every label: leave --train-ratio out.")
        if (self.folds or self.train_ratio == 1) and (self.split_lists or self.protocol == "paper"):
            raise RsfastError("Cross-validation goes with neither --split-lists nor --protocol paper.")
        if self.tensorboard:
            require("torch.utils.tensorboard", "tensorboard")

    @cached_property
    def split(self) -> Split:
        if self.fixed_split:
            return self.fixed_split
        if self.folds or self.train_ratio == 1:
            split = Split(every := np.arange(len(self.data)), every[:0], every[:0])
        else:
            # Validation would take labels beyond those that were asked for.
            share = 0 if self.labels_per_class else VALIDATION_SHARE[self.protocol]
            split = make_split(self.data, self.train_ratio, self.split_seed, share, self.split_lists)
        if self.labels_per_class:
            return with_few_labels(self.data, split, self.labels_per_class, (self.split_seed, self.seed))
        return split

    @property
    def is_cross_validated(self) -> bool:
        return not len(self.split.test)

    @cached_property
    def fold_setups(self) -> list["Setup"]:
        splits = make_folds(self.data, self.split, self.folds, self.split_seed)
        return [replace(self, fixed_split=each, fixed_scaling=self.scaling, folds=None) for each in splits]

    @cached_property
    def scored(self) -> np.ndarray:
        """The images that the run reports on. Cross-validation scores each of the labelled ones."""
        if self.is_cross_validated:
            return self.split.train
        return self.split.test[:: math.ceil(len(self.split.test) / (self.most_scored or len(self.data)))]

    @cached_property
    def learnt(self) -> Learnt:
        data, split = self.data, self.split
        if not self.uses_unlabelled:
            return Learnt(data, split.train, split.train[:0])
        withheld = np.sort(np.random.default_rng(0).permutation(split.withheld)[:MOST_TILES])
        added = (
            new_to(data, self.pool, np.append(split.validation, split.test)) if self.pool else withheld[:0]
        )
        unlabelled = np.append(withheld, len(data) + np.arange(len(added)))
        return Learnt(with_pool(data, split.train, self.pool, added), split.train, unlabelled)

    def with_unlabelled(self, sources: Sequence[Source] = ()) -> "Setup":
        data, card = self.data, self.card()
        pool = read_pool(sources, card.layout, card.tile_size) if sources else None
        setup = self.on_same_split(uses_unlabelled=True, pool=pool)
        if pool and (barred := len(pool.tiles) - len(setup.learnt.data) + len(data)):
            why = f"are in '{data.name}' already, or lie on or beside its held-out ground"
            if not len(setup.learnt.unlabelled):
                raise RsfastError(f"All unlabelled tiles {why}. Give others, or use --labels-per-class.")
            note(f"Left out {barred:,} unlabelled tiles that {why}.")
        return setup

    def labelled_only(self) -> "Setup":
        return self.on_same_split(uses_unlabelled=False)

    def on_same_split(self, **changes: Any) -> "Setup":
        """A copy that neither draws the split nor fits the scaling again."""
        return replace(self, fixed_split=self.split, fixed_scaling=self.scaling, **changes)

    @cached_property
    def scaling(self) -> Scaling:
        return self.fixed_scaling or fit_scaling(self.data, np.append(self.split.train, self.split.withheld))

    @property
    def task(self) -> Task:
        return SingleLabel(self.data.classes)

    @property
    def loader(self) -> Loader:
        if (key := self.data.content_hash) not in self._loaders:
            self._loaders[key] = open_loader(self.data, self.loader_kind, self.runtime.device)
        return self._loaders[key]

    @cached_property
    def learning_loader(self) -> Loader:
        """Of `learnt.data`. Only the native loader reads a pool."""
        if len(self.learnt.data) == len(self.data):
            return self.loader
        return open_loader(self.learnt.data, "native", self.runtime.device)

    def features(self, network: Network) -> Callable[[np.ndarray], Tensor]:
        """From indices into `learnt.data` to a probe's features."""
        features = Features(network, self.card(), self.runtime, self.home / "features")
        return partial(features.of, self.learnt.data, self.learning_loader)

    def close(self) -> None:
        """Let go of the loaders, each of which may hold a copy of the data on the GPU."""
        self._loaders.clear()

    @property
    def choosing_part(self) -> str:
        """The part of the split that choices are made on. The papers make theirs on the test set."""
        return "test" if self.protocol == "paper" else "validation"

    def labels(self, part: str) -> np.ndarray:
        return self.data.labels[self.scored if part == "test" else getattr(self.split, part)]

    def hashes(self) -> dict[str, np.ndarray]:
        return {part: self.data.hashes[indices] for part, indices in self.split.parts().items()}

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
            source_side=data.source_side,
            nodata=data.nodata,
            units=data.units,
            seen_as_stored=np.setdiff1d(data.stored_hashes[shown], seen),
            seen_unlabelled=self.learnt.unlabelled_hashes(),
        )

    def stages(self, recipe: Recipe) -> list[Stage]:
        height, width = (recipe.input_side(side, self.pretrained) for side in self.data.shape[:2])
        stages = recipe.stages(len(self.learnt.indices), height * width * (self.runtime.device.type == "cpu"))
        return stages if self.runtime.ranks.world_size == 1 else [self._divisible(stage) for stage in stages]

    def _divisible(self, stage: Stage) -> Stage:
        """The batch is the global one, and each rank takes an equal part of it."""
        ranks, batch_size = self.runtime.ranks.world_size, min(stage.batch_size, len(self.learnt.indices))
        if batch_size < 2 * ranks:
            raise RsfastError(
                f"A batch of {batch_size} gives each of {ranks} processes fewer than two images. "
                "Raise --batch-size, or start fewer processes."
            )
        return replace(stage, batch_size=batch_size - batch_size % ranks)

    def sampler(self, chain: Chain, batch_size: int, key: tuple[int, int], balanced: bool = False) -> Sampler:
        """`key` is the seed and the stage's number."""
        data, indices, loader, device = (
            self.learnt.data,
            self.learnt.indices,
            self.learning_loader,
            self.runtime.device,
        )
        return Sampler(
            data, self.task, loader, indices, self.scaling, chain, batch_size, key, device, balanced
        )

    def stage_sampler(self, stage: Stage, number: int = 0) -> Sampler:
        if len(self.split.train) < 2:
            raise RsfastError("The split leaves one training image. Add images, or raise --train-ratio.")
        return self.sampler(stage.chain, stage.batch_size, (self.seed, number), stage.balance == "sampling")

    def test_scores(self, logits: Tensor) -> Evaluation:
        return self.task.evaluate(logits, self.labels("test"))

    def record(self, logits: Tensor, whose: str, **fields: Any) -> Record:
        """Of a model that gave `logits` for the scored images. Under cross-validation it says `whose`."""
        if self.is_cross_validated:
            tests = ((each, np.searchsorted(self.scored, each.scored)) for each in self.fold_setups)
            folds = tuple(fold.test_scores(logits[places])["test"] for fold, places in tests)
            fields |= {"folds": folds, "cross_validated": whose}
        return Record(**self.test_scores(logits), **fields)

    def cross_validated(self, test_logits: Callable[["Setup"], Tensor]) -> Tensor:
        """Each labelled image's logits, from the fold that tests it."""
        logits = torch.cat([test_logits(fold) for fold in self.fold_setups])
        return logits[np.concatenate([fold.scored for fold in self.fold_setups]).argsort()]

    def check_unseen(self, card: Card, name: str) -> None:
        """Refuse a model that would carry knowledge of the test images into this setup."""
        if leaked := int(card.has_seen(self.data)[np.union1d(self.split.test, self.scored)].sum()):
            raise RsfastError(
                f"{name} has seen {leaked:,} of this run's test images, so the scores would flatter. "
                "Use the --train-ratio and --split-seed that it was trained with, or another model."
            )

    def write_circumstances(self, folder: Path, step: Step | None = None) -> None:
        """Write the split, as source paths, and what the run ran on."""
        paths = self.data.paths
        split = {name: [paths[i] for i in part] for name, part in self.split.parts().items()}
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
            else RunFolder.under(self.runs or self.home / "runs", label, identity, ranks)
        )

    def data_identity(self) -> dict[str, Any]:
        parts = [part.tolist() for part in (self.split.train, self.split.validation, self.split.test)]
        return {
            "dataset": self.data.name,
            "content": self.data.content_hash,
            "split": digest([parts, vars(self.scaling)]),
            "protocol": self.protocol,
        }

    def fitting_identity(self) -> Identity:
        """All that shapes a model which is fitted without a recipe, as a probe is."""
        settings: dict[str, Any] = self.data_identity() | {"pretrained": self.pretrained}
        if len(self.learnt.unlabelled):
            settings["unlabelled"] = digest(self.learnt.data.stored_hashes[self.learnt.unlabelled].tolist())
        if self.is_cross_validated:
            settings["folds"] = digest([self.folds, *(each.scored.tolist() for each in self.fold_setups)])
        elif len(self.scored) < len(self.split.test):
            settings["scored"] = len(self.scored)
        return Identity(settings)

    def identity(self, *recipes: Recipe) -> Identity:
        """All that shapes what `recipes` train here, but for the architectures and any teacher."""
        first_stages = [self.stages(recipe)[0] for recipe in recipes]
        settings = {
            "seed": self.seed,
            "recipes": list(recipes),
            "epochs": [stage.epochs for stage in first_stages],
            "batch_sizes": [stage.batch_size for stage in first_stages],
        }
        # Several recipes train on shares of the data, where their budgets come out otherwise.
        return Identity(
            self.fitting_identity().settings | settings, BUDGET_FIELDS if len(recipes) == 1 else frozenset()
        )
