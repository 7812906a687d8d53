"""What the kernels share: activations, and matrix products that round as cuDNN's do."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}
LEAST_DOT_SIDE = 16

_LOG2_E = tl.constexpr(1.4426950408889634)


def uses_tf32() -> bool:
    """The kernels stand in for convolutions, so they follow PyTorch's setting for those."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def dot_side(length: int, most: int) -> int:
    """The side of a product's tile that covers `length` values, if `most` allows."""
    return max(LEAST_DOT_SIDE, min(triton.next_power_of_2(length), most))


@triton.jit
def activate(values: tl.tensor, ACTIVATION: tl.constexpr, STORED: tl.constexpr) -> tl.tensor:
    """In fp32, for a result of type `STORED`."""
    if ACTIVATION == "relu":
        values = tl.maximum(values, 0.0)
    elif ACTIVATION == "relu6":
        values = tl.clamp(values, 0.0, 6.0)
    elif ACTIVATION == "sigmoid":
        values = _sigmoid(values)
    elif ACTIVATION == "silu" and STORED.is_bf16():
        # One special-function instruction instead of two. Its 11 good bits are more than bf16 keeps.
        half = 0.5 * values
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
        values = half + half * tanh
    elif ACTIVATION == "silu":
        values = values * _sigmoid(values)
    return values


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if not left.dtype.is_fp32():
        total = tl.dot(left, right, total)
    elif TF32:
        total = tl.dot(_nearest_tf32(left), _nearest_tf32(right), total, input_precision="tf32")
    else:
        total = tl.dot(left, right, total, input_precision="tf32x3")
    return total


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(values * -_LOG2_E))  # a division would add range checks
    return root * root


@triton.jit
def _nearest_tf32(values: tl.tensor) -> tl.tensor:
    """Tensor cores cut the last 13 bits off, which would shrink every layer's output a little."""
    return ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
