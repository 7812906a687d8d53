"""A model as users know it: one network or several, with all that is needed to feed it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from rsfast.data.dataset import Dataset
from rsfast.data.scaling import Scaling, check_scaling
from rsfast.models.network import Network
from rsfast.runtime.errors import RsfastError

Mix = Literal["logits", "probabilities"]
Protocol = Literal["honest", "paper"]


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

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.size, len(self.bands)

    def having_seen(self, *others: "Card") -> "Card":
        cards = self, *others
        seen = np.unique(np.concatenate([card.seen for card in cards]))
        chose_on_test = any(card.protocol == "paper" for card in cards)
        return replace(self, seen=seen, protocol="paper" if chose_on_test else "honest")

    def held_out(self, data: Dataset) -> np.ndarray:
        """Which images of `data` the model may be scored on."""
        if data.content_hash == self.dataset_hash:
            # A given split may leave images unused, such as kin of the training images. They are no test set.
            return np.isin(data.hashes, self.tested) & ~np.isin(data.hashes, self.seen)
        return ~np.isin(data.hashes, self.seen)

    def check_input(self, data: Dataset) -> None:
        """Refuse a dataset whose pixels are not of the kind that the model knows."""
        if (data.bands, data.dtype) != (self.bands, self.dtype):
            raise RsfastError(
                f"The model takes {self.dtype} bands {', '.join(self.bands)}, but '{data.name}' has "
                f"{data.dtype} bands {', '.join(data.bands)}. Convert matching images, choosing with --bands."
            )
        if data.shape[:2] != self.size:
            raise RsfastError(
                f"The model takes {self.size[0]}x{self.size[1]} px, but '{data.name}' is stored at "
                f"{data.shape[0]}x{data.shape[1]}. Convert it again with --size."
            )
        sample = np.stack([data[index][0] for index in range(0, len(data), max(1, len(data) // 16))])
        check_scaling(self.scaling, sample, data.name)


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


def combine(logits: Sequence[Tensor], weights: Sequence[float], mix: Mix = "logits") -> Tensor:
    """The logits of an ensemble, from those of its members."""
    if len(logits) == 1:
        return logits[0]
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
