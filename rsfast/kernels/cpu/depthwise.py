"""Depthwise convolution. oneDNN's backward pass takes ten to twenty times as long as its forward one."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsfast.kernels.cpu.channels import (
    Activations,
    add_up,
    block_start,
    blocked_zeros,
    empty_channels_last,
    nhwc,
)
from rsfast.kernels.cpu.threads import Floats, kernel, serial, share_out, team
from rsfast.kernels.cpu.vectors import LANES, load, splat, store

PIXELS = 64  # about this many are visited for every tap while they are in the cache

Spans = NDArray[np.int64]


class Axis(NamedTuple):
    """How inputs, outputs and taps meet along one axis. Padding is never read: the spans leave it out."""

    by_output: Spans  # how many pairs, the first input and the first tap; both then step by one
    by_input: (
        Spans  # how many, the first output and the first tap; the one steps back, the other by the stride
    )
    by_tap: Spans  # how many, the first input and the first output; the one steps by the stride


@cache
def axis(inputs: int, taps: int, stride: int, before: int, after: int) -> Axis:
    """For `inputs` with that much padding `before` and `after` them."""
    outputs = (before + inputs + after - taps) // stride + 1
    output, tap = np.indices((outputs, taps)).reshape(2, -1)
    meetings = np.stack([output * stride + tap - before, output, tap], axis=1)
    meetings = meetings[(meetings[:, 0] >= 0) & (meetings[:, 0] < inputs)]

    def spans(column: int, count: int, ordered: Spans) -> Spans:
        table = np.zeros((count, 3), np.int64)
        keys, first, table_counts = np.unique(ordered[:, column], return_index=True, return_counts=True)
        table[keys] = np.column_stack([table_counts, np.delete(ordered[first], column, axis=1)])
        return table

    return Axis(spans(1, outputs, meetings), spans(0, inputs, meetings[::-1]), spans(2, taps, meetings))


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, stride: int, down: Axis, across: Axis) -> Tensor:
        taps = np.ascontiguousarray(weight.detach().numpy()[:, 0].transpose(1, 2, 0))
        shape = *inputs.shape[:2], len(down.by_output), len(across.by_output)
        outputs = empty_channels_last(shape, inputs.dtype)
        _filter(team(), nhwc(inputs), taps, down.by_output, across.by_output, 1, 1, nhwc(outputs))
        ctx.save_for_backward(inputs)
        ctx.rest = taps, stride, down, across
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), (taps, stride, down, across), dy = ctx.saved_tensors, ctx.rest, nhwc(gradients[0])
        d_inputs = empty_channels_last(inputs.shape, inputs.dtype)
        _filter(team(), dy, taps, down.by_input, across.by_input, -1, stride, nhwc(d_inputs))
        d_taps = np.zeros_like(taps).reshape(-1, taps.shape[2])
        _tap_gradients(team(), nhwc(inputs), dy, down.by_tap, across.by_tap, stride, d_taps)
        d_weight = np.ascontiguousarray(d_taps.T).reshape(-1, 1, *taps.shape[:2])
        return d_inputs, torch.from_numpy(d_weight), None, None, None


@serial
def _filter(
    threads: int,
    source: Activations,
    taps: Floats,
    down: Spans,
    across: Spans,
    source_step: int,
    tap_step: int,
    target: Activations,
) -> None:
    share_out(
        threads, _write_filtered, len(source), (source, taps, down, across, source_step, tap_step, target)
    )


@serial
def _tap_gradients(
    threads: int, x: Activations, dy: Activations, down: Spans, across: Spans, stride: int, d_taps: Floats
) -> None:
    sums = blocked_zeros(threads, len(down) * len(across), x.shape[3])
    share_out(threads, _sum_tap_gradients, len(x), (x, dy, down, across, stride, sums))
    add_up(sums, d_taps)


@kernel
def _write_filtered(
    part: int,
    start: int,
    stop: int,
    source: Activations,
    taps: Floats,
    down: Spans,
    across: Spans,
    source_step: int,
    tap_step: int,
    target: Activations,
) -> None:
    _, height, width, channels = source.shape
    source_step, tap_step = source_step * channels, tap_step * channels
    source_size, target_size = height * width * channels, len(down) * len(across) * channels
    # Images a, b, c and d share each load of a tap, and their additions need not wait for each other.
    for image in range(start, stop, 4):
        last = stop - 1 - image  # which is repeated where fewer than four are left
        b, c, d = min(1, last), min(2, last), min(3, last)
        for row in range(len(down)):
            for column in range(len(across)):
                pixel = image * target_size + (row * len(across) + column) * channels
                source_corner = image * source_size + (down[row, 1] * width + across[column, 1]) * channels
                tap_corner = (down[row, 2] * taps.shape[1] + across[column, 2]) * channels
                rows, columns = down[row, 0], across[column, 0]
                for block in range(0, channels, LANES):
                    channel = block_start(block, channels)
                    of_a = of_b = of_c = of_d = splat(0)
                    for i in range(rows):
                        for j in range(columns):
                            at = source_corner + (i * width + j) * source_step + channel
                            tap = load(taps, tap_corner + (i * taps.shape[1] + j) * tap_step + channel)
                            of_a += load(source, at) * tap
                            of_b += load(source, at + b * source_size) * tap
                            of_c += load(source, at + c * source_size) * tap
                            of_d += load(source, at + d * source_size) * tap
                    store(target, pixel + channel, of_a)
                    store(target, pixel + channel + b * target_size, of_b)
                    store(target, pixel + channel + c * target_size, of_c)
                    store(target, pixel + channel + d * target_size, of_d)


@kernel
def _sum_tap_gradients(
    part: int,
    start: int,
    stop: int,
    x: Activations,
    dy: Activations,
    down: Spans,
    across: Spans,
    stride: int,
    sums: Floats,
) -> None:
    _, height, width, channels = x.shape
    _, out_height, out_width, _ = dy.shape
    band = max(1, PIXELS // out_width)
    for image in range(start, stop):
        for top in range(0, out_height, band):
            for tap in range(len(down) * len(across)):
                rows, input_row, first_row = down[tap // len(across)]
                columns, input_column, first_column = across[tap % len(across)]
                in_band = range(max(top - first_row, 0), min(top + band - first_row, rows))
                if len(in_band) == 0 or columns == 0:
                    continue
                x_corner = (image * height + input_row) * width + input_column
                dy_corner = (image * out_height + first_row) * out_width + first_column
                for block in range(0, channels, LANES):
                    channel, total = block_start(block, channels), load(sums[part, tap], block)
                    for row in in_band:
                        x_at = (x_corner + row * stride * width) * channels + channel
                        dy_at = (dy_corner + row * out_width) * channels + channel
                        of_row = splat(0)
                        for step in range(0, columns * channels, channels):
                            of_row += load(x, x_at + step * stride) * load(dy, dy_at + step)
                        total += of_row
                    store(sums[part, tap], block, total)
