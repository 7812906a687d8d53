"""The squeeze-excite gate, from the partial sums that the depthwise kernel leaves.

Its two layers are products over the whole batch. A program for each image would save two launches, but would
read all the weights once an image, which is more than the image itself in a network's last blocks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from rsfast.kernels.gpu.arithmetic import LEAST_DOT_SIDE, dot_side
from rsfast.kernels.gpu.pointwise import Pointwise, ProductTile

TILE_VALUES = 2048
MOST_PARTS = 64  # for each step of the sum


class Gate(nn.Module):
    """Sums (images, parts, channels) over `pixels` pixels to factors (images, 1, 1, channels)."""

    def __init__(self, reduce: Pointwise, expand: Pointwise) -> None:
        super().__init__()
        self.reduce, self.expand = reduce, expand
        # There is one pixel an image, so small tiles and long steps keep the wait short.
        self.reduce_tile = ProductTile(LEAST_DOT_SIDE, LEAST_DOT_SIDE, dot_side(reduce.inputs, 128))
        self.expand_tile = ProductTile(LEAST_DOT_SIDE, 64, dot_side(expand.inputs, 64))

    def forward(self, sums: Tensor, pixels: int) -> Tensor:
        means = _launch(sums, pixels, self.reduce.weight.dtype)
        return self.expand(self.reduce(means, self.reduce_tile), self.expand_tile)

    def reference(self, sums: Tensor, pixels: int) -> Tensor:
        means = (sums.sum(1) / pixels).to(self.reduce.weight.dtype)
        return self.expand.reference(self.reduce.reference(means[:, None, None]))

    def bytes_moved(self, images: int, parts: int) -> int:
        """With the writing of the sums and the reading of the factors, which only a gate calls for."""
        each_way = images * self.reduce.inputs * (parts * torch.float32.itemsize + self.reduce.bias.itemsize)
        return 2 * each_way + self.reduce.bytes_moved(images) + self.expand.bytes_moved(images)


def _allocate(sums: Tensor, pixels: int, dtype: torch.dtype) -> Tensor:
    return sums.new_empty(sums.shape[0], 1, 1, sums.shape[2], dtype=dtype)


@torch.library.custom_op("rsfast::means", mutates_args=())
def _launch(sums: Tensor, pixels: int, dtype: torch.dtype) -> Tensor:
    out = _allocate(sums, pixels, dtype)
    count, parts, channels = sums.shape
    tile_parts = min(triton.next_power_of_2(parts), MOST_PARTS)
    tile_channels = min(triton.next_power_of_2(channels), TILE_VALUES // tile_parts)
    with torch.cuda.device_of(out):
        grid = count, triton.cdiv(channels, tile_channels)
        _means[grid](sums.contiguous(), out, pixels, parts, channels, tile_parts, tile_channels)
    return out


_launch.register_fake(_allocate)


@triton.jit
def _means(
    sums: tl.tensor, out: tl.tensor, PIXELS: tl.constexpr, PARTS: tl.constexpr, CHANNELS: tl.constexpr,
    TILE_PARTS: tl.constexpr, TILE_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    total = tl.zeros([TILE_PARTS, TILE_CHANNELS], tl.float32)
    for start in range(0, PARTS, TILE_PARTS):
        part = start + tl.arange(0, TILE_PARTS)[:, None]
        present = (part < PARTS) & (channel[None, :] < CHANNELS)
        total += tl.load(sums + (image * PARTS + part) * CHANNELS + channel[None, :], present, other=0.0)
    tl.store(out + image * CHANNELS + channel, tl.sum(total, 0) * (1 / PIXELS), channel < CHANNELS)
