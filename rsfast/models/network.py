"""One network: a body behind its own resizing and normalisation."""

import math
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn import functional

from rsfast.imagery.bands import shown_bands
from rsfast.models.bodies import build_body, build_probe, config_of, full_name, logit_layers
from rsfast.models.probe import Probe
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

MOST_PATCH_LAYERS = 4
FROZEN_SIDES = 112, 224  # both are whole patches of 14 px and of 16
# How timm's many architectures refuse a size or a band count.
_REFUSALS = RuntimeError, AssertionError, ValueError, TypeError


@dataclass(frozen=True)
class Architecture:
    name: str
    classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: tuple[int, int]  # what the body sees of a whole image
    fixed_size: bool  # the body takes no other size, so crops are resized to it too
    frozen: bool = False  # the body is a `Probe`


class Network(nn.Module):
    """Images in 0..1 to logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, architecture: Architecture, image_size: tuple[int, int], pretrained: bool = False
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.image_size = image_size
        self.body = (build_probe if architecture.frozen else build_body)(
            architecture.name, len(architecture.mean), architecture.classes, architecture.size, pretrained
        )
        self.register_buffer("mean", torch.tensor(architecture.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(architecture.std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor, zoom: float = 1.0) -> Tensor:
        """Early in training, `zoom` makes what the body sees smaller."""
        images = (images - self.mean) / self.std
        size = self.architecture.size
        if not self.architecture.fixed_size:
            height, width = images.shape[-2:]
            size = (
                int(zoom * height * size[0] // self.image_size[0]),
                int(zoom * width * size[1] // self.image_size[1]),
            )
        if size != images.shape[-2:]:
            images = functional.interpolate(images, size, mode="bilinear")
        return self.body(images)

    @property
    def probe(self) -> Probe | None:
        return self.body if isinstance(self.body, Probe) else None

    def without_head(self) -> "Network":
        """A copy that gives what the classifier is given; of a probe, the frozen features."""
        bare = deepcopy(self)
        bare.body.reset_classifier(0)  # type: ignore[operator]
        return bare

    def head_parameters(self) -> list[nn.Parameter]:
        layers = logit_layers(self.body, self.architecture.classes)
        return [parameter for layer in layers for parameter in layer.parameters()]

    @torch.no_grad()
    def accepts(self, height: int, width: int, zoom: float = 1.0) -> bool:
        try:
            self.eval()(self.mean.new_zeros(1, len(self.mean), height, width), zoom)
        except _REFUSALS:
            return False
        return True

    def strides_over_one_cell(self, height: int, width: int) -> bool:
        """Whether such images have shrunk to one row or column before some strided convolution."""
        return any(max(layer.stride) > 1 and 1 in sides for layer, sides in self._convolutions(height, width))

    def size_that_is_seen_whole(self) -> tuple[int, int]:
        """A convolution that cuts patches drops any rest. This size leaves none at the first that did."""
        for layer, sides in self._convolutions(*self.image_size):
            if type(layer) is nn.Conv2d and layer.kernel_size == layer.stride and layer.padding == (0, 0):
                patches = (
                    math.ceil(side / patch) * patch / side
                    for side, patch in zip(sides, layer.stride, strict=True)
                )
                height, width = (
                    round(side * more) for side, more in zip(self.architecture.size, patches, strict=True)
                )
                if (height, width) != self.architecture.size:
                    return height, width
        return self.architecture.size

    def _convolutions(self, height: int, width: int) -> list[tuple[nn.Conv2d, torch.Size]]:
        """In the order that they run, each with the height and width of its input."""
        met = []
        with ExitStack() as undo:
            for layer in self.modules():
                undo.callback(setattr, layer, "training", layer.training)  # `accepts` turns it off
                if isinstance(layer, nn.Conv2d):
                    hook = layer.register_forward_pre_hook(
                        lambda each, inputs: met.append((each, inputs[0].shape[2:]))
                    )
                    undo.enter_context(hook)
            self.accepts(height, width)
        return met


def frozen_side(size: tuple[int, int]) -> int:
    """At which a frozen teacher sees tiles of `size`."""
    return FROZEN_SIDES[max(size) >= FROZEN_SIDES[0]]


def build_frozen(
    model: str, size: tuple[int, int], bands: tuple[str, ...], classes: int, pretrained: bool
) -> Network:
    """A probe that has yet to be fitted."""
    name, colours = full_name(model), shown_bands(bands)
    config, side = config_of(name), frozen_side(size)
    mean, std = (
        tuple(each[colours.index(band)] if band in colours else fmean(each) for band in range(len(bands)))
        for each in (config.mean, config.std)
    )
    for seen in (side, side), config.input_size[1:]:
        with suppress(*_REFUSALS):
            network = Network(Architecture(name, classes, mean, std, seen, True, True), size, pretrained)
            network.body.get_buffer("colours").copy_(torch.tensor(colours))
            return network.eval()
    raise RsfastError(f"{name} cannot serve as a frozen teacher. Choose another model.")


def build_network(
    model: str, shape: tuple[int, int, int], classes: int, pretrained: bool, least_side: int = 0
) -> Network:
    """A network for images of `shape`, which enlarges them if a side is shorter than `least_side`."""
    name = full_name(model)
    config = config_of(name)
    height, width, bands = shape
    mean, std = (tuple(v) if len(v) == bands else (fmean(v),) * bands for v in (config.mean, config.std))
    zoom = max(1.0, least_side / min(height, width))
    wanted, native = (round(height * zoom), round(width * zoom)), config.input_size[1:]
    failure = ""
    for size, fixed_size in (wanted, config.fixed_input_size), (native, True):
        try:
            network = Network(
                Architecture(name, classes, mean, std, size, fixed_size), (height, width), pretrained
            )
            for _ in range(MOST_PATCH_LAYERS):
                if (whole := network.size_that_is_seen_whole()) == network.architecture.size:
                    break
                network = Network(replace(network.architecture, size=whole), (height, width), pretrained)
        except _REFUSALS as error:
            failure = f" ({error})"
            continue
        if network.accepts(height, width):
            if size != wanted:
                note(f"{name} cannot take {height}x{width} px, so it resizes images to {size[0]}x{size[1]}.")
            return network
    raise RsfastError(f"{name} cannot be built for images of {bands} bands{failure}. Choose another model.")
