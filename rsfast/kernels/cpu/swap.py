"""Putting the training kernels into a network. The layers that they replace are their reference."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, get_same_padding
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional

from rsfast.kernels.cpu.batch_norm import Activation, BatchNormAct
from rsfast.kernels.cpu.depthwise import Depthwise, axis
from rsfast.kernels.cpu.threads import has_openmp
from rsfast.kernels.cpu.vectors import LANES

ACTIVATIONS = {
    nn.Identity: Activation(),
    nn.ReLU: Activation(least=0.0),
    nn.ReLU6: Activation(least=0.0, most=6.0),
    nn.SiLU: Activation(silu=True),
}
NORM_BEFORE_SQUEEZE = {InvertedResidual: "bn2", DepthwiseSeparableConv: "bn1"}


def obstacle() -> str | None:
    """Why this machine cannot use the kernels."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "they are written for x86 processors with AVX2 or AVX-512"
    return None if has_openmp() else "this PyTorch does not run on GNU OpenMP"


def with_cpu_kernels(network: nn.Module) -> nn.Module:
    """A twin for training that shares `network`'s parameters and statistics, and leaves its code alone."""
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    twin = copy.deepcopy(network, shared).train()
    module: Any
    for module in twin.modules():
        if _is_plain_batch_norm(module):
            module.forward = partial(_batch_norm, module, None)
        elif _is_plain_depthwise(module):
            module.forward = partial(_depthwise, module)
        elif _is_grouped(module):
            module.forward = partial(_in_fp32, module.forward)
        elif _is_pointwise(module):
            module.forward = partial(_pointwise, module)
    block: Any
    for block in twin.modules():
        if norm := _norm_before_squeeze(block):
            norm.forward = partial(_batch_norm, norm, block.se)
            block.se.forward = lambda gated: gated
    return twin


def _is_plain_depthwise(convolution: Any) -> bool:
    return (
        type(convolution) in (nn.Conv2d, Conv2dSame)
        and convolution.groups == convolution.in_channels == convolution.out_channels >= LANES
        and convolution.stride[0] == convolution.stride[1]
        and convolution.dilation == (1, 1)
        and convolution.padding_mode == "zeros"
        and not isinstance(convolution.padding, str)
    )


def _is_grouped(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d) and module.groups > 1


def _is_pointwise(convolution: Any) -> bool:
    return (
        type(convolution) is nn.Conv2d
        and convolution.kernel_size == convolution.stride == (1, 1)
        and convolution.padding == (0, 0)
    )


def _is_plain_batch_norm(norm: Any) -> bool:
    return (
        type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.num_features >= LANES
        and isinstance(getattr(norm, "drop", nn.Identity()), nn.Identity)
    )


def _norm_before_squeeze(block: Any) -> Any:
    if type(block) not in NORM_BEFORE_SQUEEZE or type(block.se) is not SqueezeExcite:
        return None
    norm = getattr(block, NORM_BEFORE_SQUEEZE[type(block)])
    adjacent = _is_plain_batch_norm(norm) and type(norm.act) in ACTIVATIONS and type(block.aa) is nn.Identity
    return norm if adjacent else None


def _batch_norm(norm: Any, squeeze: Any, inputs: Tensor) -> Tensor:
    layer = getattr(norm, "act", None)
    excite, parameters = (partial(_gate, squeeze), squeeze.parameters()) if squeeze else (None, ())
    activation = ACTIVATIONS.get(type(layer), Activation())
    outputs = BatchNormAct.apply(inputs, norm, activation, excite, norm.weight, norm.bias, *parameters)
    return outputs if layer is None or type(layer) in ACTIVATIONS else layer(outputs)


def _gate(squeeze: Any, means: Tensor) -> Tensor:
    reduce, expand = squeeze.conv_reduce, squeeze.conv_expand
    hidden = squeeze.act1(functional.linear(means, reduce.weight.flatten(1), reduce.bias))
    return squeeze.gate(functional.linear(hidden, expand.weight.flatten(1), expand.bias))


def _pointwise(convolution: nn.Conv2d, inputs: Tensor) -> Tensor:
    """On small maps, a matrix product differentiates faster than a convolution, but only in bf16."""
    if not torch.is_autocast_enabled("cpu"):
        return nn.Conv2d.forward(convolution, inputs)
    pixels = functional.linear(inputs.permute(0, 2, 3, 1), convolution.weight.flatten(1), convolution.bias)
    return pixels.permute(0, 3, 1, 2)


def _in_fp32(convolve: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """oneDNN differentiates a grouped convolution more slowly in bf16."""
    with torch.autocast("cpu", enabled=False):
        return convolve(inputs.float()).to(inputs.dtype)


def _depthwise(convolution: Any, inputs: Tensor) -> Tensor:
    stride, axes = convolution.stride[0], []
    for size, taps, padding in zip(
        inputs.shape[2:], convolution.kernel_size, convolution.padding, strict=True
    ):
        total = (
            get_same_padding(size, taps, stride, 1) if isinstance(convolution, Conv2dSame) else 2 * padding
        )
        axes.append(axis(size, taps, stride, total // 2, total - total // 2))
    outputs = Depthwise.apply(inputs, convolution.weight, stride, *axes)
    return (
        outputs if convolution.bias is None else outputs + convolution.bias.view(-1, 1, 1).to(outputs.dtype)
    )
