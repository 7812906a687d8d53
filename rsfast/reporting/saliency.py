"""Where in an image a network looks. The layers are found by running it, so none has to be named."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.models import Beit, Eva, VisionTransformer
from torch import Tensor
from torch.nn import functional

from rsfast.models.network import Network
from rsfast.reporting.activations import Call, watching

LEAST_CELLS = 3  # along a side. A 64 px image ends as 2 x 2 features, which point at nothing

Axes = tuple[int, int]


def method_for(network: Network) -> str:
    return "attention" if isinstance(network.body, VisionTransformer | Beit | Eva) else "Grad-CAM"


def saliency(network: Network, image_chw: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """A map in 0..1 of the image's size, and the logits. Only Grad-CAM depends on `label`."""
    batch = image_chw[None].clone()
    attends = method_for(network) == "attention"
    cells, logits = _rollout(network, batch) if attends else _grad_cam(network, batch, label)
    heat = functional.interpolate(cells.detach()[None, None], batch.shape[-2:], mode="bilinear")[0, 0]
    return heat / heat.max().clamp_min(torch.finfo(heat.dtype).tiny), logits.detach()


@torch.enable_grad()
def _grad_cam(network: Network, batch: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """Selvaraju et al. (2017), at the coarsest feature map that still has LEAST_CELLS."""
    depths = {layer: name.count(".") for name, layer in network.body.named_modules()}
    with watching(depths) as calls:
        logits = network(batch.requires_grad_())
    size = calls[-1].inputs[0].shape[-2:]  # the body's own call ends last
    maps = [(call, axes) for call in reversed(calls) if (axes := _spatial_axes(call.output, size))]
    # The slow member of an updated ensemble does not know the newest classes.
    if not maps or label >= logits.shape[1]:
        return logits.new_zeros(1, 1), logits

    def rank(found: tuple[Call, Axes]) -> tuple[int, int, int]:
        call, axes = found
        sides = [call.output.shape[axis] for axis in axes]
        # The outermost layer gives the whole trunk, where an inner one may give only a branch.
        return max(0, LEAST_CELLS - min(sides)), math.prod(sides), depths[call.layer]

    call, axes = min(maps, key=rank)
    (gradient,) = torch.autograd.grad(logits[0, label], call.output, materialize_grads=True)
    weighted = gradient.mean(axes, keepdim=True) * call.output
    return weighted.movedim(axes, (0, 1)).flatten(2).sum(2).relu(), logits


def _spatial_axes(output: object, size: tuple[int, int]) -> Axes | None:
    """The two axes that keep the image's proportions, but for rounding. Channels come first or last."""
    if not isinstance(output, Tensor) or output.ndim != 4 or len(output) != 1 or not output.requires_grad:
        return None
    for rows, columns in (2, 3), (1, 2):
        if abs(output.shape[rows] * size[1] - output.shape[columns] * size[0]) < 2 * max(size):
            return rows, columns
    return None


@torch.no_grad()
def _rollout(network: Network, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Attention rollout (Abnar and Zuidema, 2020): how much of each patch reaches the classifier."""
    body: Any = network.body
    layers = [layer for layer in body.blocks.modules() if hasattr(layer, "attn_drop")]
    with _unfused(layers), watching(layer.attn_drop for layer in layers) as calls:
        logits = network(batch)
    prefix, grid = body.num_prefix_tokens, body.patch_embed.grid_size
    reach = logits.new_zeros(prefix + math.prod(grid))
    reach[0 if body.global_pool == "token" else slice(prefix, None)] = 1
    for call in reversed(calls):
        reach = (reach + reach @ call.output[0].mean(0)) / 2  # half goes round by the residual connection
    patches = reach[prefix:].view(grid)
    return patches - patches.min(), logits


@contextmanager
def _unfused(layers: list[Any]) -> Iterator[None]:
    """The fused kernel never forms the attention matrix."""
    before = [getattr(layer, "fused_attn", False) for layer in layers]
    for layer in layers:
        layer.fused_attn = False
    try:
        yield
    finally:
        for layer, fused in zip(layers, before, strict=True):
            layer.fused_attn = fused
