"""Where architectures and their pretrained weights come from: timm, and two of our own."""

import difflib
from functools import cache
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg
from torch import nn

from rsfast.models.googlenet import GoogLeNet
from rsfast.models.hscnn import HighSpeedCnn
from rsfast.models.names import SHORT_NAMES, TEACHERS
from rsfast.models.probe import Probe
from rsfast.runtime.errors import RsfastError

_OWN = ("googlenet", "hscnn")
_OWN_CONFIG = PretrainedCfg(mean=(0.5,) * 3, std=(0.5,) * 3)
_OR_FROM_SCRATCH = "or pass --no-pretrained to start from random weights."


def is_known(model: str) -> bool:
    return model in (*_OWN, *SHORT_NAMES, *TEACHERS) or timm.is_model(model)


def full_name(model: str) -> str:
    """The timm name, with its tag, that a short name or a timm name stands for."""
    if model in _OWN:
        return model
    name = SHORT_NAMES.get(model, model)
    base = name.partition(".")[0]
    if not timm.is_model(base):
        close = difflib.get_close_matches(base, timm.list_models())
        raise RsfastError(
            f"Unknown model '{model}'. Give a short name ({', '.join([*SHORT_NAMES, *_OWN])}), "
            "a timm name or the path of an rsfast model file."
            + (f" Similar timm names: {', '.join(close)}." if close else "")
        )
    try:
        tag = config_of(name).tag
    except RuntimeError:
        tagged = ", ".join(timm.list_pretrained(f"{base}.*")) or "none"
        raise RsfastError(f"Unknown model '{model}'. timm has these weights for it: {tagged}.") from None
    return f"{base}.{tag}" if tag else base


def is_foundation(model: str) -> bool:
    """Whether its weights come without a classifier, as self-supervised ones do."""
    return config_of(full_name(model)).num_classes == 0


def config_of(name: str) -> PretrainedCfg:
    return _OWN_CONFIG if name in _OWN else timm.get_pretrained_cfg(name) or PretrainedCfg()


def build_probe(model: str, bands: int, classes: int, size: tuple[int, int], pretrained: bool) -> Probe:
    if model in _OWN:
        raise RsfastError(f"A frozen teacher is a timm model, which {model} is not.")
    return Probe(build_body(model, 3, 0, size, pretrained), bands, classes, size)


def build_body(model: str, bands: int, classes: int, size: tuple[int, int], pretrained: bool) -> nn.Module:
    name = full_name(model)  # a model file must not be able to name an address to fetch from
    if name == "hscnn":
        return HighSpeedCnn(bands, classes)  # from scratch by definition
    config = config_of(name)
    if pretrained and name != "googlenet" and not config.has_weights:
        raise RsfastError(
            f"timm has no pretrained weights for {name}. Choose another model, {_OR_FROM_SCRATCH}"
        )
    resized = config.fixed_input_size and size != config.input_size[1:]
    sizing: dict[str, Any] = {"img_size": size} if resized else {}
    try:
        if name == "googlenet":
            return GoogLeNet(bands, classes, pretrained)
        body = timm.create_model(name, pretrained, num_classes=classes, in_chans=bands, **sizing)
    except Exception as error:  # a download fails in many ways, and each HTTP client has its own classes
        if not pretrained:
            raise
        build_body(name, bands, classes, size, pretrained=False)  # raises if the weights were not the cause
        raise RsfastError(
            f"The pretrained weights of {name} could not be fetched ({type(error).__name__}). "
            "Check the network connection, or copy the Hugging Face cache (HF_HOME) from a machine that has "
            f"them, {_OR_FROM_SCRATCH}"
        ) from error
    # timm scales a new EfficientNet or MobileNet classifier by the class count: far too large for a few.
    for layer in logit_layers(body, classes):
        layer.reset_parameters()
    return body


def logit_layers(body: Any, classes: int) -> list[nn.Linear | nn.Conv2d]:
    """The classifier without any BatchNorm or hidden layer that it holds. A distilled ViT has two."""
    heads = body.get_classifier()
    layers = nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).modules()
    return [
        each for each in layers if isinstance(each, nn.Linear | nn.Conv2d) and len(each.weight) == classes
    ]


@cache
def has_batch_norm(name: str) -> bool:
    if name in _OWN:
        return True
    with torch.device("meta"):  # which allocates and draws nothing
        return any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in timm.create_model(name).modules()
        )
