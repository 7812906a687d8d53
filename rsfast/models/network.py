"""One network: a timm model behind its own resizing and normalisation."""

import difflib
from dataclasses import dataclass
from statistics import fmean

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from rsfast.models.names import SHORT_NAMES
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError


@dataclass(frozen=True)
class Architecture:
    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: tuple[int, int]  # what the body sees of a whole image
    fixed_size: bool  # the body takes no other size, so crops are resized to it too


class Network(nn.Module):
    """Images in 0..1 to logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, architecture: Architecture, image_size: tuple[int, int], classes: int, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.image_size = image_size
        self.body = _body(architecture, classes, pretrained)
        self.register_buffer("mean", torch.tensor(architecture.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(architecture.std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        size = self.architecture.size
        if not self.architecture.fixed_size:
            height, width = images.shape[-2:]
            size = height * size[0] // self.image_size[0], width * size[1] // self.image_size[1]
        if size != images.shape[-2:]:
            images = functional.interpolate(images, size, mode="bilinear")
        return self.body(images)

    def head_parameters(self) -> list[nn.Parameter]:
        heads = self.body.get_classifier()
        return list(nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).parameters())


def full_name(model: str) -> str:
    """The timm name, with its tag, that a short name or a timm name stands for."""
    name = SHORT_NAMES.get(model, model)
    base, _, tag = name.partition(".")
    if not timm.is_model(base):
        close = difflib.get_close_matches(base, timm.list_models())
        raise RsfastError(
            f"Unknown model '{model}'. Give a short name ({', '.join(SHORT_NAMES)}), a timm name or the "
            "path of an rsfast model file." + (f" Similar timm names: {', '.join(close)}." if close else "")
        )
    if tag and name not in (tagged := timm.list_pretrained(f"{base}.*")):
        raise RsfastError(
            f"Unknown model '{model}'. timm has these weights for it: {', '.join(tagged) or 'none'}."
        )
    config = timm.get_pretrained_cfg(name)
    return f"{base}.{config.tag}" if config and config.tag else base


def build_network(
    model: str, shape: tuple[int, int, int], classes: int, pretrained: bool, least_side: int = 0
) -> Network:
    """A network for images of `shape`, which enlarges them if a side is shorter than `least_side`."""
    name = full_name(model)
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    height, width, bands = shape
    mean, std = (tuple(v) if len(v) == bands else (fmean(v),) * bands for v in (config.mean, config.std))
    zoom = max(1.0, least_side / min(height, width))
    wanted, native = (round(height * zoom), round(width * zoom)), config.input_size[1:]
    for size, fixed_size in (wanted, config.fixed_input_size), (native, True):
        try:
            architecture = Architecture(name, mean, std, size, fixed_size)
            network = Network(architecture, (height, width), classes, pretrained).eval()
            with torch.no_grad():
                network(torch.zeros(1, bands, height, width))
        except (RuntimeError, AssertionError, ValueError, TypeError, NotImplementedError) as error:
            failure = error
            continue
        if size != wanted:
            note(f"{name} cannot take {height}x{width} px, so it resizes images to {size[0]}x{size[1]}.")
        return network
    raise RsfastError(f"{name} cannot take images of {bands} bands ({failure}). Choose another model.")


def _body(architecture: Architecture, classes: int, pretrained: bool) -> nn.Module:
    name = full_name(architecture.name)  # a model file must not be able to name an address to fetch from
    config = timm.get_pretrained_cfg(name)
    remedy = "or pass --no-pretrained to start from random weights."
    if pretrained and not (config and config.has_weights):
        raise RsfastError(f"timm has no pretrained weights for {name}. Choose another model, {remedy}")
    resized = config and config.fixed_input_size and architecture.size != config.input_size[1:]
    size = {"img_size": architecture.size} if resized else {}
    try:
        return timm.create_model(
            name, pretrained, num_classes=classes, in_chans=len(architecture.mean), **size
        )
    except OSError as error:
        raise RsfastError(
            f"The pretrained weights of {name} could not be fetched ({type(error).__name__}). "
            f"Check the connection to huggingface.co, {remedy}"
        ) from error
