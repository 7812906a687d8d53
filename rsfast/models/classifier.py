"""A model as users know it: one network or several, with all that is needed to feed it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from rsfast.data.dataset import Dataset
from rsfast.data.sources.tiles import TileSize
from rsfast.imagery.bands import band_key
from rsfast.imagery.fitting import Layout
from rsfast.imagery.image import lowest_value
from rsfast.imagery.units import Scaling, Units, check_units
from rsfast.models.network import Network
from rsfast.models.tasks import SingleLabel, Task
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

Mix = Literal["logits", "probabilities", "features"]
Protocol = Literal["honest", "paper"]
SEEN = "seen", "seen_as_stored", "seen_unlabelled"


@dataclass(frozen=True, eq=False)
class Card:
    """What a model takes in and gives out, and what it has been shown."""

    classes: tuple[str, ...]
    bands: tuple[str, ...]
    source_bands: tuple[str, ...]  # of the files that `bands` were chosen from
    size: tuple[int, int]
    dtype: str
    scaling: Scaling
    dataset: str
    dataset_hash: str
    protocol: Protocol
    seen: np.ndarray  # content hashes of the images that it trained and validated on
    tested: np.ndarray  # and of its run's test images
    pixel_metres: float | None = None  # the side of a pixel on the ground, where the training data gave it
    source_side: int = 0  # of its dataset's images before they were resized, if that is known
    nodata: float | None = None  # what marked the gaps in its dataset, if that had any
    fills_gaps: bool = True
    units: Units | None = None  # as its dataset recorded them
    # The seen images' hashes as stored, where resizing or a choice of bands made those differ.
    seen_as_stored: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    # Both hashes of the images that it learnt from without their labels.
    seen_unlabelled: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.size, len(self.bands)

    @property
    def task(self) -> Task:
        return SingleLabel(self.classes)

    @property
    def layout(self) -> Layout:
        """Gaps look as they did in training, or else black, like the corners of a rotated image."""
        gap = lowest_value(self.dtype) if self.nodata is None else self.nodata
        return Layout(
            self.size,
            self.bands,
            self.dtype,
            self.source_bands or self.bands,
            gap if self.fills_gaps else None,
            self.scaling,
            self.units,
        )

    @property
    def tile_size(self) -> TileSize:
        return TileSize(max(self.size), self.pixel_metres, self.source_side or max(self.size))

    def having_seen(self, *others: "Card") -> "Card":
        cards = self, *others
        seen: dict[str, Any] = {
            name: np.unique(np.concatenate([getattr(card, name) for card in cards])) for name in SEEN
        }
        chose_on_test = any(card.protocol == "paper" for card in cards)
        return replace(self, **seen, protocol="paper" if chose_on_test else "honest")

    def has_seen(self, data: Dataset) -> np.ndarray:
        """Which images of `data` the model trained or validated on."""
        seen = np.concatenate([getattr(self, name) for name in SEEN])
        return np.isin(data.hashes, seen) | np.isin(data.stored_hashes, seen)

    def held_out(self, data: Dataset, as_own: bool = False) -> np.ndarray:
        """Which images the model may be scored on. `as_own` takes `data` for its run's, even if changed."""
        unseen = ~self.has_seen(data)
        if not as_own and data.content_hash != self.dataset_hash:
            return unseen
        # The rest may be kin of the training images: those that a given split left out, or chips cut anew.
        tested = np.isin(data.hashes, self.tested) & unseen
        if as_own and not tested.any():
            raise RsfastError(
                f"'{data.name}' has changed, and holds none of the run's test images. If its images are "
                f"truly new to the model, ask for them with --data {data.name}."
            )
        if (found := len(np.unique(data.hashes[tested]))) < len(self.tested):
            note(f"'{data.name}' holds {found:,} of the run's {len(self.tested):,} test images.")
        return tested

    def check_input(self, data: Dataset) -> None:
        """Refuse a dataset whose pixels are not of the kind that the model knows."""
        if data.dtype != self.dtype or list(map(band_key, data.bands)) != list(map(band_key, self.bands)):
            raise RsfastError(
                f"The model takes {self.dtype} bands {', '.join(self.bands)}, but '{data.name}' has "
                f"{data.dtype} bands {', '.join(data.bands)}. Convert matching images, choosing with --bands."
            )
        if None not in (self.units, data.units) and self.units != data.units:
            raise RsfastError(
                f"The model's images declared {self.units}, and those of '{data.name}' {data.units}. "
                "Convert them together with images like the model's, or train a new model."
            )
        if data.shape[:2] != self.size:
            raise RsfastError(
                f"The model takes {self.size[0]}x{self.size[1]} px, but '{data.name}' is stored at "
                f"{data.shape[0]}x{data.shape[1]}. Convert it again with --size."
            )
        sample = np.stack([data[index][0] for index in range(0, len(data), max(1, len(data) // 16))])
        try:
            check_units(sample, self.scaling)
        except RsfastError as error:
            raise RsfastError(f"{data.name}: {error}") from error


@dataclass(frozen=True, eq=False)
class Lineage:
    """What a two-speed model needs in order to be updated."""

    version: tuple[int, int]  # major for the slow member, minor for the fast
    datasets: tuple[str, ...]
    slow: str
    changes: dict[str, Any]  # the user's, to the recipes
    pretrained: bool
    hashes: dict[str, np.ndarray]  # of every image that was ever in each part of the split

    @property
    def name(self) -> str:
        return "{}.{}".format(*self.version)

    def next(self, major: bool, dataset: str, hashes: dict[str, np.ndarray]) -> "Lineage":
        return replace(
            self,
            version=(self.version[0] + 1, 0) if major else (self.version[0], self.version[1] + 1),
            datasets=(*(name for name in self.datasets if name != dataset), dataset),
            hashes={part: np.union1d(each, self.hashes.get(part, each)) for part, each in hashes.items()},
        )


class Classifier(nn.Module):
    """Images in 0..1 to logits. A single network is an ensemble of one."""

    def __init__(
        self, card: Card, networks: Sequence[Network], weights: Sequence[float] = (1.0,), mix: Mix = "logits"
    ) -> None:
        super().__init__()
        self.card = card
        self.networks = list(networks)
        self.members = nn.ModuleList(networks)
        self.weights = tuple(weights)
        self.mix = mix
        self.lineage: Lineage | None = None

    def forward(self, images: Tensor) -> Tensor:
        return combine([network(images).float() for network in self.networks], self.weights, self.mix)

    @property
    def has_probe(self) -> bool:
        return any(each.probe for each in self.networks)

    def without_heads(self) -> "Classifier":
        """A copy that gives features in place of logits: its networks', side by side."""
        return Classifier(
            self.card, [each.without_head() for each in self.networks], self.weights, "features"
        )


def combine(logits: Sequence[Tensor], weights: Sequence[float], mix: Mix = "logits") -> Tensor:
    """The logits of an ensemble, from those of its members."""
    if len(logits) == 1:
        return logits[0]
    if mix == "features":
        return torch.cat(list(logits), 1)
    votes = (
        logits if mix == "logits" else [_completed(each.softmax(1), logits[0].softmax(1)) for each in logits]
    )
    mean = torch.stack([weight * vote for weight, vote in zip(weights, votes, strict=True)]).sum(0)
    return mean if mix == "logits" else mean.clamp_min(torch.finfo(mean.dtype).tiny).log()


def _completed(vote: Tensor, first_vote: Tensor) -> Tensor:
    """A member that does not know the last classes yet leaves them to the first member, which does."""
    if vote.shape[1] == first_vote.shape[1]:
        return vote
    known, unknown = first_vote[:, : vote.shape[1]], first_vote[:, vote.shape[1] :]
    return torch.cat([vote * known.sum(1, keepdim=True), unknown], dim=1)
