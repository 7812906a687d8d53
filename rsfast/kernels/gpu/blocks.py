"""timm's inverted-residual blocks as launches of the kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from timm.layers import Conv2dSame
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import Tensor, nn

from rsfast.kernels.gpu.depthwise import Depthwise, PatchTile, output_size, patches_per_image
from rsfast.kernels.gpu.gate import Gate
from rsfast.kernels.gpu.pointwise import Pointwise, ProductTile

BLOCK_TYPES = InvertedResidual, DepthwiseSeparableConv

# By the class's name, since timm has a Sigmoid of its own beside PyTorch's.
_ACTIVATIONS = {"Identity": "none", "ReLU": "relu", "ReLU6": "relu6", "Sigmoid": "sigmoid", "SiLU": "silu"}


class UnsupportedError(Exception):
    """The block has a part that no kernel computes."""


@dataclass(frozen=True)
class Plan:
    """A tile for each launch. With none for a block's expansion, the depthwise kernel computes that too."""

    expand: ProductTile | None
    depthwise: PatchTile
    project: ProductTile

    def __str__(self) -> str:
        return ", ".join(f"{name} {'x'.join(map(str, tile))}" for name, tile in vars(self).items() if tile)


class Stages(nn.Module):
    """The weights of one BatchNorm-folded block, laid out for the kernels."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        if block.conv_s2d is not None or type(block.aa) is not nn.Identity:
            raise UnsupportedError("no kernel for space-to-depth or anti-aliasing")
        self.expand: Pointwise | None = None
        if isinstance(block, InvertedResidual):
            self.expand = _pointwise(block.conv_pw, block.bn1)
            self.depthwise = _depthwise(block.conv_dw, block.bn2)
            self.project = _pointwise(block.conv_pwl, block.bn3)
        else:
            self.depthwise = _depthwise(block.conv_dw, block.bn1)
            self.project = _pointwise(block.conv_pw, block.bn2)
        self.gate = _gate(block.se)
        self.has_skip = block.has_skip

    def plans(self) -> list[Plan]:
        apart = self.expand.tiles() if self.expand else [None]
        together = self.depthwise.expanding_tiles(self.expand) if self.expand else []
        fronts = [*product(apart, self.depthwise.tiles()), *product([None], together)]
        return [Plan(*front, project) for front, project in product(fronts, self.project.tiles())]

    def search(self, seconds: Callable[[Plan], float]) -> None:
        """Try the promising plans. The launches' times add up, so their tiles are settled one at a time."""
        plans = self.plans()
        best = plans[0]
        for kept in ("expand", "depthwise"), ("expand", "project"), ("depthwise", "project"):
            alike = [plan for plan in plans if all(getattr(plan, n) == getattr(best, n) for n in kept)]
            best = min(alike, key=seconds)
        for plan in plans:
            if plan.expand is None and plan.project == best.project:
                seconds(plan)


class FusedBlock(nn.Module):
    """Takes and gives NCHW in channels_last, as the stock block does."""

    def __init__(self, stages: Stages, plan: Plan) -> None:
        super().__init__()
        self.stages, self.plan = stages, plan

    def forward(self, features: Tensor) -> Tensor:
        stages, plan = self.stages, self.plan
        source, summed = features.permute(0, 2, 3, 1), stages.gate is not None
        if stages.expand and plan.expand:
            wide, sums = stages.depthwise(stages.expand(source, plan.expand), plan.depthwise, summed)
        else:
            wide, sums = stages.depthwise(source, plan.depthwise, summed, stages.expand)
        gate = stages.gate(sums, wide.shape[1] * wide.shape[2]) if stages.gate else None
        out = stages.project(wide, plan.project, gate, source if stages.has_skip else None)
        return out.permute(0, 3, 1, 2)

    def bytes_moved(self, images: int, height: int, width: int) -> int:
        """If each launch reads its inputs and writes its outputs exactly once."""
        stages, plan = self.stages, self.plan
        out_height, out_width = output_size(height, width, stages.depthwise.stride)
        total = stages.project.bytes_moved(images * out_height * out_width, stages.has_skip)
        if stages.expand and plan.expand:
            total += stages.expand.bytes_moved(images * height * width)
        total += stages.depthwise.bytes_moved(images, height, width, None if plan.expand else stages.expand)
        if stages.gate:
            total += stages.gate.bytes_moved(images, patches_per_image(out_height, out_width, plan.depthwise))
        return total


def _pointwise(layer: Any, after: nn.Module) -> Pointwise:
    weights = _weights(layer, after)
    if (layer.kernel_size, layer.stride, layer.padding, layer.groups) != ((1, 1), (1, 1), (0, 0), 1):
        raise UnsupportedError(f"no kernel for {layer}")
    return Pointwise(*weights)


def _depthwise(layer: Any, after: nn.Module) -> Depthwise:
    weights, same = _weights(layer, after), isinstance(layer, Conv2dSame)
    if not (
        layer.groups == layer.in_channels == layer.out_channels
        and layer.kernel_size in ((3, 3), (5, 5))
        and layer.stride in ((1, 1), (2, 2))
        and layer.dilation == (1, 1)
        and (same or layer.padding == (layer.kernel_size[0] // 2,) * 2)
    ):
        raise UnsupportedError(f"no kernel for {layer}")
    return Depthwise(*weights, layer.stride[0], same)


def _gate(layer: nn.Module) -> Gate | None:
    if type(layer) is nn.Identity:
        return None
    if type(layer) is not SqueezeExcite:
        raise UnsupportedError(f"no kernel for {type(layer).__name__}")
    return Gate(_pointwise(layer.conv_reduce, layer.act1), _pointwise(layer.conv_expand, layer.gate))


def _weights(layer: Any, after: nn.Module) -> tuple[Tensor, Tensor, str]:
    """Weight, bias and activation. Folding leaves a BatchNorm's activation in its place."""
    activation = _ACTIVATIONS.get(type(after).__name__)
    if activation is None:
        raise UnsupportedError(f"no kernel for {type(after).__name__}")
    if type(layer) not in (nn.Conv2d, Conv2dSame) or layer.bias is None:
        raise UnsupportedError(f"no kernel for {type(layer).__name__}")
    return layer.weight, layer.bias, activation
