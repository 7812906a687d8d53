"""Running a model on a bounded sample of its test images: saliency, mistakes and t-SNE."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from sklearn.manifold import TSNE
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from rsfast.augment.augmenter import scaled
from rsfast.data.dataset import Dataset
from rsfast.imagery.bands import RGB
from rsfast.kernels.raw_batch import RawBatch
from rsfast.models.classifier import Card, Classifier, combine
from rsfast.reporting.activations import features_of
from rsfast.reporting.naming import network_name
from rsfast.reporting.pictures import picture_of, shown_band_names
from rsfast.reporting.records import Embedding, Gallery, Inspection, Tile
from rsfast.reporting.saliency import method_for, saliency, stretched
from rsfast.runtime.device import kind_of

EXPLAINED_IMAGES, SHOWN_MISTAKES = 8, 16
TILE = 192  # pixels
BATCH_SIZE = 16
# A sample is as large as this much arithmetic allows, within the two bounds.
SAMPLE_FLOPS = {"cpu": 5e11, "gpu": 1e14}
LEAST_SAMPLE, MOST_SAMPLE = 180, 900
LEAST_EMBEDDED, MOST_EMBEDDED_CLASSES = 8, 60


@dataclass(frozen=True)
class HeldOut:
    """A run's test images. A place is a position among them."""

    data: Dataset
    indices: np.ndarray
    card: Card
    device: torch.device

    @property
    def labels(self) -> np.ndarray:
        return self.data.labels[self.indices]

    def images(self, places: np.ndarray) -> Tensor:
        pixels = np.stack([self.data[index][0] for index in self.indices[places]])
        return scaled(RawBatch.of(torch.from_numpy(pixels)), self.card.scaling).to(self.device)

    def batches(self, places: np.ndarray) -> Iterator[Tensor]:
        return (self.images(places[at : at + BATCH_SIZE]) for at in range(0, len(places), BATCH_SIZE))

    def in_turns(self) -> np.ndarray:
        """All places, shuffled so that the classes take turns: any first few are a balanced sample."""
        places = np.random.default_rng(0).permutation(len(self.indices))
        by_class = np.argsort(self.labels[places], kind="stable")
        labels = self.labels[places[by_class]]
        turns = np.arange(len(labels)) - np.searchsorted(labels, labels)
        return places[by_class[np.lexsort((by_class, turns))]]

    @torch.no_grad()
    def sample_size(self, model: nn.Module) -> int:
        with FlopCounterMode(display=False) as counter:
            model(self.images(np.array([0])))
        affordable = SAMPLE_FLOPS[kind_of(self.device)] / max(1, counter.get_total_flops())
        return int(np.clip(affordable, LEAST_SAMPLE, MOST_SAMPLE))

    def file_name(self, place: int) -> str:
        """Without folders. A chip's name is only a place, so it keeps its scene's."""
        path = PureWindowsPath(self.data.paths[self.indices[place]])  # it splits at either slash
        return f"{path.parent.name}/{path.name}" if path.parent.suffix and not path.suffix else path.name

    def band_note(self) -> str:
        bands = self.card.bands
        return "" if bands == RGB else f" Bands shown: {shown_band_names(bands)}, scaled as for the model."


def inspect(models: Mapping[str, Classifier], held_out: HeldOut, logits: Tensor | None) -> Inspection:
    """The first of `models` is the run's own. `logits` are its, of all test images, if they were kept."""
    for each in models.values():
        each.requires_grad_(False).to(held_out.device)
    model = next(iter(models.values()))
    return Inspection(
        _saliency(models, held_out), _mistakes(model, held_out, logits), _embed(model, held_out)
    )


def _saliency(models: Mapping[str, Classifier], held_out: HeldOut) -> Gallery:
    places = held_out.in_turns()[:EXPLAINED_IMAGES]
    columns = []
    for image, label in zip(held_out.images(places), held_out.labels[places].tolist(), strict=True):
        picture = picture_of(image, held_out.card.bands, TILE)
        answers = (tile for model in models.values() for tile in _answers(model, image, label, picture))
        columns.append([Tile(picture, (held_out.card.classes[label],)), *answers])
    headings = [heading for name, model in models.items() for heading in _headings(name, model)]

    caption = "Random test images, with each model's answer. Warm colours speak for the true class."
    if any(len(model.networks) > 1 for model in models.values()):
        caption += " An ensemble's map is the weighted mean of its members' maps."
    tiles = [tile for row in zip(*columns, strict=True) for tile in row]
    return Gallery(caption + held_out.band_note(), tiles, ("image\nand true class", *headings))


def _headings(name: str, model: Classifier) -> list[str]:
    if len(model.networks) == 1:
        return [f"{name}\n{method_for(model.networks[0])}"]
    return [f"{name}\nweighted mean", *(f"{network_name(net)}\n{method_for(net)}" for net in model.networks)]


def _answers(model: Classifier, image: Tensor, label: int, picture: Image.Image) -> Iterator[Tile]:
    """The model's, and then that of each member, if it has several."""
    heats, logits = zip(*(saliency(network, image, label) for network in model.networks), strict=True)
    if len(heats) > 1:
        mean = stretched(combine(heats, model.weights))
        heats, logits = (mean, *heats), (combine(logits, model.weights, model.mix), *logits)
    for heat, each in zip(heats, logits, strict=True):
        confidence, guess = each[0].softmax(0).max(0)
        lines = model.card.classes[guess], f"{confidence:.0%}"
        yield Tile(_overlay(picture, heat), lines, wrong=int(guess) != label)


def _overlay(picture: Image.Image, heat: Tensor) -> Image.Image:
    colours = colormaps["turbo"](heat.cpu().numpy(), bytes=True)[..., :3]
    return Image.blend(
        picture.convert("L").convert("RGB"), Image.fromarray(colours).resize(picture.size), 0.5
    )


@torch.no_grad()
def _mistakes(model: Classifier, held_out: HeldOut, logits: Tensor | None) -> Gallery:
    places = np.arange(len(held_out.indices))
    if logits is None:
        places = held_out.in_turns()[: held_out.sample_size(model)]
        logits = torch.cat([model(batch).cpu() for batch in held_out.batches(places)])
    confidences, guesses = (each.numpy() for each in logits.double().softmax(1).max(1))
    labels, classes = held_out.labels[places], held_out.card.classes
    wrong = np.flatnonzero(guesses != labels)
    among = f"{'a sample of ' * (len(places) < len(held_out.indices))}{len(places):,} test images"
    if not len(wrong):
        return Gallery(f"There is no mistake among {among}.", [])
    worst = wrong[np.argsort(-confidences[wrong], kind="stable")][:SHOWN_MISTAKES]
    tiles = [
        Tile(
            picture_of(image, held_out.card.bands, TILE),
            (
                classes[labels[each]],
                f"→ {classes[guesses[each]]}",
                f"{confidences[each]:.1%} sure",
                held_out.file_name(places[each]),
            ),
        )
        for each, image in zip(worst, held_out.images(places[worst]), strict=True)
    ]
    caption = f"{len(worst)} of {len(wrong):,} among {among}: the true class, then the model's answer."
    return Gallery(f"{caption} A wrong label often shows up here.{held_out.band_note()}", tiles)


def _embed(model: Classifier, held_out: HeldOut) -> Embedding | None:
    network = model.networks[int(np.argmax(model.weights))]
    commonest = np.argsort(-np.bincount(held_out.labels), kind="stable")[:MOST_EMBEDDED_CLASSES]
    places = held_out.in_turns()
    places = places[np.isin(held_out.labels[places], commonest)][: held_out.sample_size(network)]
    features = torch.cat([features_of(network, batch).cpu() for batch in held_out.batches(places)])
    features = functional.normalize(features - features.mean(0))
    if len(features.unique(dim=0)) < LEAST_EMBEDDED:
        return None
    tsne = TSNE(perplexity=min(30, (len(places) - 1) / 3), max_iter=500, random_state=0)
    whose = (
        f"{network_name(network)}, the member with most weight," if len(model.networks) > 1 else "the model"
    )
    caption = (
        f"What {whose} gives its classifier, for {len(places):,} test images. A number stands on a central "
        "image of its class. Distances between clusters mean little."
    )
    return Embedding(caption, tsne.fit_transform(features.numpy()), held_out.labels[places])
