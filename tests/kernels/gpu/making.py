"""Layers, blocks and networks with random weights."""

import torch
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import nn

from rsfast.inference.folding import fold_batch_norms
from rsfast.kernels.gpu.depthwise import Depthwise
from rsfast.kernels.gpu.gate import Gate
from rsfast.kernels.gpu.pointwise import Pointwise

EFFICIENT = {"act_layer": nn.SiLU, "se_layer": SqueezeExcite}


def pointwise(inputs, outputs, activation="silu"):
    return Pointwise(2 * torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs), activation)


def depthwise(channels, kernel, stride, same=False, activation="silu"):
    return Depthwise(
        torch.randn(channels, 1, kernel, kernel), torch.randn(channels), activation, stride, same
    )


def gate(channels, squeezed):
    return Gate(pointwise(channels, squeezed), pointwise(squeezed, channels, "sigmoid"))


def folded(*layers, shape, device="cpu", dtype=torch.float32):
    """The layers in a row as the frozen route holds them, and a batch for them."""
    model, images = nn.Sequential(*layers), torch.randn(shape)
    torch.optim.swa_utils.update_bn([images + 0.5], model)
    model = fold_batch_norms(model, images).requires_grad_(False)
    return tuple(each.to(device, dtype, memory_format=torch.channels_last) for each in (model, images))


def one_block(device):
    return folded(DepthwiseSeparableConv(8, 8), shape=(2, 8, 2, 2), device=device)


def small_network(device, dtype=torch.float32):
    """A block of each of EfficientNet, its TensorFlow port and MobileNetV2."""
    return folded(
        nn.Conv2d(3, 8, 3, padding=1),
        DepthwiseSeparableConv(8, 4, **EFFICIENT),
        InvertedResidual(4, 8, stride=2, pad_type="same", exp_ratio=4, **EFFICIENT),
        InvertedResidual(8, 8, exp_ratio=2, act_layer=nn.ReLU6),
        nn.Flatten(),
        nn.Linear(8 * 2 * 2, 5),
        shape=(2, 3, 4, 3),
        device=device,
        dtype=dtype,
    )
