"""A depthwise convolution with its bias, its activation and the squeeze-excite sums, in one launch.

The output is cut into patches a few columns wide. A thread keeps the taps of a few channels in registers and
walks down one patch. It loads each input value once, and adds it to every unfinished output that it touches.
It also sums what it stores, so the sums need neither atomics nor a reduction between threads.

Given an expansion, the kernel takes the block's narrow input, and computes each wide value on the tensor
cores where it would have loaded it. The expanded tensor then never exists, but patches repeat their borders.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from timm.layers.padding import get_same_padding
from torch import Tensor, nn
from torch.nn import functional

from rsfast.kernels.gpu.arithmetic import ACTIVATIONS, activate, add_product, dot_side, uses_tf32
from rsfast.kernels.gpu.pointwise import Pointwise

WARPS = 4
PATCHES_PER_WARP = 16  # when expanding: the rows of one tensor-core instruction
MOST_EXPANDED_INPUTS = 32  # the expansion's weights stay on the chip, whole


class PatchTile(NamedTuple):
    rows: int
    columns: int
    channels: int  # of a thread; when expanding, of a program
    stages: int  # steps down the patch whose loads are in flight at once


class Depthwise(nn.Module):
    """Takes and gives NHWC. `same` is TensorFlow's padding, which puts an odd pixel after the image."""

    taps: Tensor  # kernel, kernel, channels
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, activation: str, stride: int, same: bool) -> None:
        super().__init__()
        self.channels, _, self.kernel, _ = weight.shape
        self.activation, self.stride, self.same = activation, stride, same
        self.register_buffer("taps", weight.detach()[:, 0].permute(1, 2, 0).contiguous())
        self.register_buffer("bias", bias.detach())

    def forward(
        self, source: Tensor, tile: PatchTile, summed: bool, expand: Pointwise | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output, and its fp32 sums as (images, parts, channels), with no parts unless `summed`."""
        padding = [self._padding(side)[0] for side in source.shape[1:3]]
        expansion = (expand.weight, expand.bias, expand.activation) if expand else (None, None, "none")
        return _launch(
            source,
            self.taps,
            self.stride,
            list(tile),
            summed,
            self.bias,
            self.activation,
            padding,
            *expansion,
        )

    def reference(self, source: Tensor, expand: Pointwise | None = None) -> tuple[Tensor, Tensor]:
        planes = (expand.reference(source) if expand else source).permute(0, 3, 1, 2)
        padded = functional.pad(planes, (*self._padding(planes.shape[3]), *self._padding(planes.shape[2])))
        weight = self.taps.permute(2, 0, 1)[:, None]
        out = functional.conv2d(padded, weight, self.bias, self.stride, groups=self.channels)
        out = ACTIVATIONS[self.activation](out).permute(0, 2, 3, 1)
        return out, out.float().sum((1, 2))[:, None]

    def bytes_moved(self, images: int, height: int, width: int, expand: Pointwise | None = None) -> int:
        read = height * width * (expand.inputs if expand else self.channels)
        written = math.prod(output_size(height, width, self.stride)) * self.channels
        weights = self.taps.nbytes + (expand.weight.nbytes if expand else 0)
        return images * (read + written) * self.taps.itemsize + weights

    def tiles(self) -> list[PatchTile]:
        """Taps and unfinished outputs must fit in registers, so a larger kernel takes fewer channels."""
        if self.kernel == 3:
            shapes = [(16, 4, 4, 3), (8, 4, 4, 1), (16, 2, 8, 1), (8, 2, 4, 3)]
        else:
            shapes = [(16, 4, 2, 3), (8, 4, 2, 1), (16, 2, 4, 3), (32, 4, 2, 1)]
        one_load = math.gcd(self.channels, 16 // self.taps.itemsize)
        tiles = (PatchTile(*shape)._replace(channels=min(shape[2], one_load)) for shape in shapes)
        return list(dict.fromkeys(tiles))

    def expanding_tiles(self, expand: Pointwise) -> list[PatchTile]:
        """None for a 5x5 kernel: its taps and the products' results together spill out of the registers."""
        if self.kernel > 3 or expand.inputs > MOST_EXPANDED_INPUTS:
            return []
        return [PatchTile(8, 4, 16, 2), PatchTile(8, 2, 16, 2)]

    def _padding(self, side: int) -> tuple[int, int]:
        both = get_same_padding(side, self.kernel, self.stride, 1) if self.same else self.kernel - 1
        return both // 2, both - both // 2


def output_size(height: int, width: int, stride: int) -> tuple[int, int]:
    return (height + stride - 1) // stride, (width + stride - 1) // stride


def patches_per_image(height: int, width: int, tile: PatchTile) -> int:
    return triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns)


def _allocate(
    source: Tensor, taps: Tensor, stride: int, tile: list[int], summed: bool, *_: object
) -> tuple[Tensor, Tensor]:
    count, height, width, _inputs = source.shape
    size, channels = output_size(height, width, stride), taps.shape[2]
    parts = patches_per_image(*size, PatchTile(*tile)) if summed else 0
    sums = source.new_empty(count, parts, channels, dtype=torch.float32)
    return source.new_empty(count, *size, channels), sums


@torch.library.custom_op("rsfast::depthwise", mutates_args=())
def _launch(
    source: Tensor, taps: Tensor, stride: int, tile: list[int], summed: bool,
    bias: Tensor, activation: str, padding: list[int],
    expand_weight: Tensor | None, expand_bias: Tensor | None, expand_activation: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, sums = _allocate(source, taps, stride, tile, summed)
    count, height, width, channels = out.shape
    patch = PatchTile(*tile)
    patches = count * patches_per_image(height, width, patch)
    # The same number of patches, but as even as can be: none walks far beyond the image.
    rows = triton.cdiv(height, triton.cdiv(height, patch.rows))
    columns = triton.cdiv(width, triton.cdiv(width, patch.columns))
    if expand_weight is None:
        lanes, tile_inputs = WARPS * 32 * patch.channels, None
        programs = triton.cdiv(patches * channels, lanes)
    else:
        lanes, tile_inputs = WARPS * PATCHES_PER_WARP, dot_side(source.shape[3], MOST_EXPANDED_INPUTS)
        programs = triton.cdiv(patches, lanes) * triton.cdiv(channels, patch.channels)
    with torch.cuda.device_of(out):
        _depthwise[(programs,)](
            source.contiguous(), taps, bias, expand_weight, expand_bias, out, sums if summed else None,
            patches, *source.shape[1:], height, width, channels, len(taps), stride, *padding,
            activation, expand_activation, uses_tf32(),
            rows, columns, patch.stages, lanes, patch.channels, tile_inputs,
            num_warps=WARPS,
        )  # fmt: skip
    return out, sums


_launch.register_fake(_allocate)


@triton.jit(do_not_specialize=["patches"])  # every batch size runs the machine code that was checked
def _depthwise(
    source: tl.tensor, weight: tl.tensor, bias: tl.tensor, expand_weight: tl.tensor, expand_bias: tl.tensor,
    out: tl.tensor, sums: tl.tensor, patches: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    OUT_HEIGHT: tl.constexpr, OUT_WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PAD_TOP: tl.constexpr, PAD_LEFT: tl.constexpr,
    ACTIVATION: tl.constexpr, EXPAND_ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
    LANES: tl.constexpr, TILE_CHANNELS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    expansion: tl.tuple = ()
    if expand_weight is None:
        # Lanes run through the channels and on into the next patch, so no channel count leaves any idle.
        lane = program * LANES + tl.arange(0, LANES)
        patch, channel = lane // CHANNELS, lane % CHANNELS
        read = channel
    else:
        tiles_across = tl.cdiv(CHANNELS, TILE_CHANNELS)
        patch = program // tiles_across * LANES + tl.arange(0, LANES)[:, None]
        channel = program % tiles_across * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
        read, down = tl.arange(0, TILE_INPUTS)[None, :], tl.arange(0, TILE_INPUTS)[:, None]
        present = (channel < CHANNELS) & (down < INPUTS)
        expansion = (
            tl.load(expand_weight + channel * INPUTS + down, present, other=0.0),
            _per_channel(expand_bias, channel, CHANNELS),
        )

    across, per_image = tl.cdiv(OUT_WIDTH, COLUMNS), tl.cdiv(OUT_WIDTH, COLUMNS) * tl.cdiv(OUT_HEIGHT, ROWS)
    image, part = patch // per_image, (patch % per_image).to(tl.int32)
    top, left = part // across * ROWS, part % across * COLUMNS
    y, x = top * STRIDE - PAD_TOP, left * STRIDE - PAD_LEFT
    corner = source + ((image * HEIGHT + y) * WIDTH + x) * INPUTS + read
    window = corner, y, x, (patch < patches) & (read < INPUTS)
    target = out + ((image * OUT_HEIGHT + top) * OUT_WIDTH + left) * CHANNELS + channel
    wanted = (patch < patches) & (channel < CHANNELS)

    taps: tl.tuple = ()
    for tap in tl.static_range(KERNEL * KERNEL):
        taps += (_per_channel(weight + tap * CHANNELS, channel, CHANNELS),)
    total = tl.zeros(wanted.shape, tl.float32)
    fresh = (tl.broadcast_to(_per_channel(bias, channel, CHANNELS), wanted.shape),) * COLUMNS

    # These first steps finish rows above the patch. Unrolled, the work for those rows is dropped as unused.
    OVERLAP: tl.constexpr = (KERNEL - 1) // STRIDE
    pending = fresh * OVERLAP
    for early in tl.static_range(-OVERLAP, 0):
        pending = _step(
            pending + fresh, early, window, taps, expansion,
            HEIGHT, WIDTH, INPUTS, KERNEL, STRIDE, COLUMNS, EXPAND_ACTIVATION, TF32,
        )[COLUMNS:]  # fmt: skip
    for row in tl.range(ROWS, num_stages=STAGES):
        lines = _step(
            pending + fresh, row, window, taps, expansion,
            HEIGHT, WIDTH, INPUTS, KERNEL, STRIDE, COLUMNS, EXPAND_ACTIVATION, TF32,
        )  # fmt: skip
        pending = lines[COLUMNS:]
        for column in tl.static_range(COLUMNS):
            values = activate(lines[column], ACTIVATION, out.dtype.element_ty)
            inside = wanted
            if OUT_HEIGHT % ROWS != 0 or OUT_WIDTH % COLUMNS != 0:
                inside &= (top + row < OUT_HEIGHT) & (left + column < OUT_WIDTH)
                values = tl.where(inside, values, 0.0)
            tl.store(target + row * (OUT_WIDTH * CHANNELS) + column * CHANNELS, values, inside)
            total += values
    if sums is not None:
        tl.store(sums + patch * CHANNELS + channel, total, wanted)


@triton.jit
def _step(
    lines: tl.tuple, row: tl.tensor, window: tl.tuple, taps: tl.tuple, expansion: tl.tuple,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr, KERNEL: tl.constexpr,
    STRIDE: tl.constexpr, COLUMNS: tl.constexpr, EXPAND_ACTIVATION: tl.constexpr, TF32: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Add the last input rows that output `row` needs to `lines`, which are that row and those below it."""
    corner, y, x, present = window
    for tap_row in tl.static_range(KERNEL - STRIDE, KERNEL):
        down = row * STRIDE + tap_row
        start, in_rows = corner + down * (WIDTH * INPUTS), (y + down >= 0) & (y + down < HEIGHT)
        loaded: tl.tuple = ()
        for along in tl.static_range((COLUMNS - 1) * STRIDE + KERNEL):
            inside = in_rows & (x + along >= 0) & (x + along < WIDTH)
            values = tl.load(start + along * INPUTS, present & inside, other=0.0)
            if len(expansion) > 0:
                values = _expand(values, inside, expansion, EXPAND_ACTIVATION, TF32)
            loaded += (values.to(tl.float32),)
        lines = _add_row(lines, loaded, taps, tap_row, KERNEL, STRIDE, COLUMNS)
    return lines


@triton.jit
def _add_row(
    lines: tl.tuple, loaded: tl.tuple, taps: tl.tuple,
    TAP_ROW: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """An input row meets `TAP_ROW` in the first line, and a row of taps `STRIDE` higher in each next one."""
    added: tl.tuple = ()
    for line in tl.static_range(len(lines) // COLUMNS):
        for column in tl.static_range(COLUMNS):
            total = lines[line * COLUMNS + column]
            if line * STRIDE <= TAP_ROW:
                for tap in tl.static_range(KERNEL):
                    total += loaded[column * STRIDE + tap] * taps[(TAP_ROW - line * STRIDE) * KERNEL + tap]
            added += (total,)
    return added


@triton.jit
def _expand(
    narrow: tl.tensor, inside: tl.tensor, expansion: tl.tuple, ACTIVATION: tl.constexpr, TF32: tl.constexpr
) -> tl.tensor:
    weights, bias = expansion
    wide = add_product(tl.broadcast_to(bias, narrow.shape[0], bias.shape[1]), narrow, weights, TF32)
    # It is the wide tensor that is padded.
    return tl.where(inside, activate(wide, ACTIVATION, narrow.dtype), 0.0)


@triton.jit
def _per_channel(values: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(values + channel, channel < CHANNELS, other=0.0).to(tl.float32)
