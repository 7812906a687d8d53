"""A 1x1 convolution as one matrix product: the gate on its input; bias, activation and residual after it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional

from rsfast.kernels.gpu.arithmetic import ACTIVATIONS, activate, add_product, dot_side, uses_tf32


class ProductTile(NamedTuple):
    pixels: int
    outputs: int
    inputs: int  # for each step of the sum


class Pointwise(nn.Module):
    """Takes and gives NHWC."""

    weight: Tensor  # outputs, inputs
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, activation: str) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape[:2]
        self.activation = activation
        self.register_buffer("weight", weight.detach().flatten(1).contiguous())
        self.register_buffer("bias", bias.detach())

    def forward(
        self, source: Tensor, tile: ProductTile, gate: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return _launch(source, self.weight, self.bias, gate, residual, self.activation, list(tile))

    def reference(self, source: Tensor, gate: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        gated = source if gate is None else source * gate
        out = ACTIVATIONS[self.activation](functional.linear(gated, self.weight, self.bias))
        return out if residual is None else out + residual

    def bytes_moved(self, pixels: int, residual: bool = False) -> int:
        values = pixels * (self.inputs + self.outputs * (1 + residual))
        return values * self.weight.itemsize + self.weight.nbytes

    def tiles(self) -> list[ProductTile]:
        """Narrow ones waste little on widths such as 96 and 144; wide ones read the input fewer times."""
        inputs = dot_side(self.inputs, 128 // self.weight.itemsize)  # a cache line of each pixel
        shapes = (128, 64), (128, 32), (64, 64), (64, 128), (128, 128)
        tiles = (ProductTile(pixels, dot_side(self.outputs, outputs), inputs) for pixels, outputs in shapes)
        return list(dict.fromkeys(tiles))


def _allocate(source: Tensor, weight: Tensor, *_: object) -> Tensor:
    return source.new_empty(*source.shape[:3], len(weight))


@torch.library.custom_op("rsfast::pointwise", mutates_args=())
def _launch(
    source: Tensor, weight: Tensor, bias: Tensor, gate: Tensor | None, residual: Tensor | None,
    activation: str, tile: list[int],
) -> Tensor:  # fmt: skip
    out = _allocate(source, weight)
    count, height, width, outputs = out.shape
    tile_pixels, tile_outputs, _ = tile
    programs = triton.cdiv(count * height * width, tile_pixels) * triton.cdiv(outputs, tile_outputs)
    gate, residual = (None if each is None else each.contiguous() for each in (gate, residual))
    with torch.cuda.device_of(out):
        _pointwise[(programs,)](
            source.contiguous(), weight, bias, gate, residual, out, count * height * width,
            height * width, *weight.shape, activation, uses_tf32(), *tile,
            num_warps=8 if tile_pixels * tile_outputs >= 128 * 128 else 4, num_stages=3,
        )  # fmt: skip
    return out


_launch.register_fake(_allocate)


@triton.jit(do_not_specialize=["pixels"])  # every batch size runs the machine code that was checked
def _pointwise(
    source: tl.tensor, weight: tl.tensor, bias: tl.tensor, gate: tl.tensor, residual: tl.tensor,
    out: tl.tensor, pixels: tl.tensor,
    IMAGE_PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    TILE_PIXELS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs share their pixels, so that all but the first find them in the L2 cache.
    program, tiles_across = tl.program_id(0), tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    first = (program // tiles_across).to(tl.int64) * TILE_PIXELS
    pixel = first + tl.arange(0, TILE_PIXELS)[:, None]
    output = program % tiles_across * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]

    total = tl.zeros([TILE_PIXELS, TILE_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        channel = start + tl.arange(0, TILE_INPUTS)
        across, down = channel[None, :], channel[:, None]
        present = (pixel < pixels) & (across < INPUTS)
        values = tl.load(source + pixel * INPUTS + across, present, other=0.0)
        if gate is not None:
            if IMAGE_PIXELS % TILE_PIXELS == 0:  # the tile lies in one image
                values *= tl.load(gate + first // IMAGE_PIXELS * INPUTS + across, across < INPUTS, other=0.0)
            else:
                values *= tl.load(gate + pixel // IMAGE_PIXELS * INPUTS + across, present, other=0.0)
        weights = tl.load(weight + output * INPUTS + down, (output < OUTPUTS) & (down < INPUTS), other=0.0)
        total = add_product(total, values, weights, TF32)

    total += tl.load(bias + output, output < OUTPUTS, other=0.0).to(tl.float32)
    total = activate(total, ACTIVATION, out.dtype.element_ty)
    at, wanted = pixel * OUTPUTS + output, (pixel < pixels) & (output < OUTPUTS)
    if residual is not None:
        total += tl.load(residual + at, wanted, other=0.0).to(tl.float32)
    tl.store(out + at, total, wanted)
