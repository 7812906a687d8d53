"""Where in an image a network looks. The layers are found by running it, so none has to be named."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from timm.models import Beit, Eva, VisionTransformer
from torch import Tensor
from torch.nn import functional

from rsfast.models.network import Network
from rsfast.reporting.activations import watching

LEAST_CELLS = 3  # along a side. A 64 px image ends as 2 x 2 features, which point at nothing


class FeatureMap(NamedTuple):
    values: Tensor
    axes: tuple[int, int]  # of its rows and columns
    depth: int  # of its layer, in the tree of modules

    @property
    def side(self) -> int:
        return min(self.values.shape[axis] for axis in self.axes)


def method_for(network: Network) -> str:
    return "attention" if isinstance(network.body, VisionTransformer | Beit | Eva) else "Grad-CAM"


def saliency(network: Network, image_chw: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """A map in 0..1, of the image's size, of what speaks for `label`; and the logits."""
    batch = image_chw[None].clone().requires_grad_()
    with torch.enable_grad():
        cells, logits = (_rollout if method_for(network) == "attention" else _grad_cam)(network, batch, label)
    heat = functional.interpolate(cells.detach()[None, None], batch.shape[-2:], mode="bilinear")[0, 0]
    return stretched(heat), logits.detach()


def stretched(heat: Tensor) -> Tensor:
    """To 0..1. A map that is flat but for rounding becomes 0, since stretching it would show noise."""
    span = heat.max() - heat.min()
    return (heat - heat.min()) / span if span > 1e-4 * heat.max() else torch.zeros_like(heat)


def _grad_cam(network: Network, batch: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """At the coarsest feature map that still has LEAST_CELLS."""
    depths = {layer: name.count(".") for name, layer in network.body.named_modules()}
    with watching(depths) as calls:
        logits = network(batch)
    size = calls[-1].inputs[0].shape[-2:]  # the body's own call ends last
    maps = [
        FeatureMap(call.output, axes, depths[call.layer])
        for call in reversed(calls)
        if (axes := _spatial_axes(call.output, size))
    ]
    if not maps:
        return logits.new_zeros(1, 1), logits
    # The outermost layer gives the whole trunk, where an inner one may give only a branch.
    chosen = min(maps, key=lambda each: (max(0, LEAST_CELLS - each.side), each.side, each.depth))
    features_hwc, gradient_hwc = (
        each.movedim(chosen.axes, (0, 1)).flatten(2)
        for each in (chosen.values, *_gradients(logits, label, [chosen.values]))
    )
    if any(1 < each.side < chosen.side for each in maps):
        # With more stages to come, Grad-CAM's mean gradient often misses the object. Each cell's own
        # gradient does better, times what sets that cell apart from the others.
        return (gradient_hwc * (features_hwc - features_hwc.mean((0, 1)))).relu().sum(2), logits
    return (features_hwc @ gradient_hwc.mean((0, 1))).relu(), logits


def _spatial_axes(output: object, size: tuple[int, int]) -> tuple[int, int] | None:
    """The two axes that keep the image's proportions, but for rounding. Channels come first or last."""
    if not isinstance(output, Tensor) or output.ndim != 4 or len(output) != 1 or not output.requires_grad:
        return None
    for rows, columns in (2, 3), (1, 2):
        if abs(output.shape[rows] * size[1] - output.shape[columns] * size[0]) < 2 * max(size):
            return rows, columns
    return None


def _rollout(network: Network, batch: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """Attention, followed back from the tokens that the classifier reads."""
    body: Any = network.body
    layers = [layer for layer in body.blocks.modules() if hasattr(layer, "attn_drop")]
    with _unfused(layers), watching(layer.attn_drop for layer in layers) as calls:
        logits = network(batch)
    attentions = [call.output for call in reversed(calls)]
    prefix, grid = body.num_prefix_tokens, body.patch_embed.grid_size
    read = logits.new_zeros(prefix + math.prod(grid))
    read[0 if body.global_pool == "token" else slice(prefix, None)] = 1
    reach = torch.zeros_like(read)
    for attention, gradient in zip(attentions, _gradients(logits, label, attentions), strict=True):
        # Without the gradient as a weight, the same few patches win in every image.
        reach = reach + (read + reach) @ (attention * gradient)[0].relu().mean(0)
    return reach[prefix:].view(grid), logits


def _gradients(logits: Tensor, label: int, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    # A slice, since the slow member of an updated ensemble lacks the newest classes: those give zeros.
    return torch.autograd.grad(logits[0, label : label + 1].sum(), tensors, materialize_grads=True)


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
