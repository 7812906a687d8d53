"""BatchNorm in training, with its activation and any squeeze-excite gate after it.

Stock PyTorch passes over the activations some twenty times for these, and keeps three copies. This keeps
only the input, and a gate's output, which the next layer keeps anyway. SiLU costs more than a pass over
memory, so it is worked out once in each direction, and a cheap second pass finishes the result in place.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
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
from rsfast.kernels.cpu.vectors import (
    LANES,
    Vector,
    lane_numbers,
    load,
    splat,
    store,
    two_to_the,
    where_less,
)

ROWS = 8  # pixels that share one load of a block's coefficients and one update of its sums
SAMPLES, SCATTER = 16, 1_000_003  # a prime step, which does not keep to the corners of the images
LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23 + 127  # a float this large has no fraction; 127 is the bias of an exponent
MEAN, SCALE, BIAS, PRECISION = range(4)  # the rows of `affine`


class Activation(NamedTuple):
    """SiLU, or else a clamp."""

    silu: bool = False
    least: float = -math.inf
    most: float = math.inf


Act = tuple[bool, float, float]  # an Activation as a plain tuple, which numba takes in much faster
Excite = Callable[[Tensor], Tensor]  # from each image's channel means to its gate


class BatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        norm: Any,
        activation: Activation,
        excite: Excite | None,
        *parameters: Tensor,
    ) -> Tensor:
        """`parameters` are the norm's weight and bias, and then those of `excite`."""
        x, act = _pixel_rows(inputs), tuple(activation)
        state = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked.view(1)
        affine = np.empty((4, x.shape[2]), np.float32)
        _measure(team(), x, *(each.detach().numpy() for each in state), norm.momentum, norm.eps, affine)
        outputs = empty_channels_last(inputs.shape, inputs.dtype)
        y, sums = _pixel_rows(outputs), np.zeros((len(x) if excite else 0, x.shape[2]), np.float32)
        _activate(team(), x, affine, act, y, sums)
        gate = np.ones((1, x.shape[2]), np.float32)
        if excite:
            ctx.means = torch.from_numpy(sums / x.shape[1]).requires_grad_()
            with torch.enable_grad(), torch.autocast("cpu", enabled=False):
                ctx.gate = excite(ctx.means)
            gate = ctx.gate.detach().numpy()
            _apply_gate(team(), gate, y)
        ctx.save_for_backward(inputs, outputs if excite else None)
        ctx.rest = affine, act, gate, parameters[2:]
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, gated), (affine, act, gate, excite_parameters) = ctx.saved_tensors, ctx.rest
        x, dy = _pixel_rows(inputs), _pixel_rows(gradients[0])
        through_gate, d_excite = np.zeros_like(gate), []
        if gated is not None:
            d_gate = torch.zeros(gate.shape)
            _pool_products(team(), _pixel_rows(gated), dy, d_gate.numpy())
            np.divide(d_gate.numpy(), gate, out=d_gate.numpy(), where=gate != 0)  # a shut gate has no slope
            d_means, *d_excite = torch.autograd.grad(ctx.gate, (ctx.means, *excite_parameters), d_gate)
            through_gate = d_means.numpy() / x.shape[1]
        d_inputs = empty_channels_last(inputs.shape, inputs.dtype)
        d_norm = np.zeros((2, x.shape[2]), np.float32)
        _differentiate(team(), x, dy, affine, act, gate, through_gate, _pixel_rows(d_inputs), d_norm)
        d_bias, d_weight = map(torch.from_numpy, d_norm)
        return d_inputs, None, None, None, d_weight, d_bias, *d_excite


def _pixel_rows(tensor: Tensor) -> Activations:
    return nhwc(tensor).reshape(len(tensor), -1, tensor.shape[1])


@serial
def _measure(
    threads: int,
    x: Activations,
    weight: Floats,
    bias: Floats,
    running_mean: Floats,
    running_variance: Floats,
    batches: Any,
    momentum: float,
    eps: float,
    affine: Floats,
) -> None:
    images, pixels, channels = x.shape
    moments, count = np.zeros((2, channels), np.float32), images * pixels
    for block in range(0, channels, LANES):  # measuring from a rough mean keeps the variance from cancelling
        channel, total = block_start(block, channels), splat(0)
        for sample in range(SAMPLES):
            total += load(x, sample * SCATTER % count * channels + channel)
        store(affine[MEAN], channel, total / SAMPLES)
    sums = blocked_zeros(threads, 2, channels)
    share_out(threads, _sum_moments, images, (x, affine, sums))
    add_up(sums, moments)
    for channel in range(channels):
        offset = moments[0, channel] / count
        variance = max(moments[1, channel] / count - offset * offset, 0.0)
        affine[MEAN, channel] += offset
        affine[PRECISION, channel] = 1 / math.sqrt(variance + eps)
        affine[SCALE, channel] = weight[channel] * affine[PRECISION, channel]
        affine[BIAS, channel] = bias[channel]
        running_mean[channel] += momentum * (affine[MEAN, channel] - running_mean[channel])
        running_variance[channel] += momentum * (variance * count / (count - 1) - running_variance[channel])
    batches[0] += 1


@serial
def _activate(threads: int, x: Activations, affine: Floats, act: Act, y: Activations, pooled: Floats) -> None:
    """Fill `y`, and `pooled`, if it has rows, with each image's sums of it."""
    sums = blocked_zeros(1, len(pooled), x.shape[2])
    share_out(threads, _write_activations, len(x), (x, affine, act, y, len(pooled) > 0, sums[0]))
    add_up(sums, pooled)


@serial
def _apply_gate(threads: int, gate: Floats, y: Activations) -> None:
    share_out(threads, _scale_by_gate, len(y), (gate, y))


@serial
def _pool_products(threads: int, y: Activations, dy: Activations, pooled: Floats) -> None:
    sums = blocked_zeros(1, len(y), y.shape[2])
    share_out(threads, _sum_products, len(y), (y, dy, sums[0]))
    add_up(sums, pooled)


@serial
def _differentiate(
    threads: int,
    x: Activations,
    dy: Activations,
    affine: Floats,
    act: Act,
    gate: Floats,
    through_gate: Floats,
    dx: Activations,
    gradients: Floats,
) -> None:
    """Fill `dx`, and `gradients` with those of the bias and the weight."""
    images, pixels, channels = x.shape
    sums = blocked_zeros(threads, 2, channels)
    share_out(threads, _undo_activation, images, (x, dy, affine, act, gate, through_gate, dx, sums))
    add_up(sums, gradients)
    through_statistics = np.empty((2, channels), np.float32)
    for channel in range(channels):
        gradients[1, channel] *= affine[PRECISION, channel]
        through_statistics[0, channel] = gradients[0, channel] / (images * pixels)
        through_statistics[1, channel] = (
            gradients[1, channel] * affine[PRECISION, channel] / (images * pixels)
        )
    share_out(threads, _undo_normalisation, images, (x, affine, through_statistics, dx))


@kernel
def _sum_moments(part: int, start: int, stop: int, x: Activations, origins: Floats, sums: Floats) -> None:
    (_, pixels, channels), own = x.shape, sums[part]
    for first in range(start * pixels, stop * pixels, ROWS):
        for block in range(0, channels, LANES):
            channel = block_start(block, channels)
            origin, total, squares = load(origins, channel), splat(0), splat(0)
            for row in range(first, min(first + ROWS, stop * pixels)):
                value = load(x, row * channels + channel) - origin
                total += value
                squares += value * value
            _add(own[0], block, total)
            _add(own[1], block, squares)


@kernel
def _write_activations(
    part: int,
    start: int,
    stop: int,
    x: Activations,
    affine: Floats,
    act: Act,
    y: Activations,
    pooling: bool,
    sums: Floats,
) -> None:
    _, pixels, channels = x.shape
    for image in range(start, stop):
        for first in range(0, pixels, ROWS):
            for block in range(0, channels, LANES):
                channel = block_start(block, channels)
                (mean, scale, bias), total = _coefficients(affine, channel), splat(0)
                for at in _places(x, image, first, channel):
                    value = _activated((load(x, at) - mean) * scale + bias, act)
                    store(y, at, value)
                    total += value
                if pooling:
                    _add(sums[image], block, total)


@kernel
def _scale_by_gate(part: int, start: int, stop: int, gate: Floats, y: Activations) -> None:
    _, pixels, channels = y.shape
    for image in range(start, stop):
        for first in range(0, pixels, ROWS):
            for block in range(0, channels, LANES):
                channel = block_start(block, channels)
                factor = _unless_done(load(gate[image], channel), block - channel, 1)
                for at in _places(y, image, first, channel):
                    store(y, at, load(y, at) * factor)


@kernel
def _sum_products(part: int, start: int, stop: int, y: Activations, dy: Activations, sums: Floats) -> None:
    _, pixels, channels = y.shape
    for image in range(start, stop):
        for first in range(0, pixels, ROWS):
            for block in range(0, channels, LANES):
                total = splat(0)
                for at in _places(y, image, first, block_start(block, channels)):
                    total += load(y, at) * load(dy, at)
                _add(sums[image], block, total)


@kernel
def _undo_activation(
    part: int,
    start: int,
    stop: int,
    x: Activations,
    dy: Activations,
    affine: Floats,
    act: Act,
    gate: Floats,
    through_gate: Floats,
    dx: Activations,
    sums: Floats,
) -> None:
    """Fill `dx` with the gradient before the activation, and sum the bias's and the scale's."""
    _, pixels, channels = x.shape
    for image in range(start, stop):
        for first in range(0, pixels, ROWS):
            for block in range(0, channels, LANES):
                channel = block_start(block, channels)
                (mean, scale, bias), d_bias, d_scale = _coefficients(affine, channel), splat(0), splat(0)
                factor, extra = _of_image(gate, image, channel), _of_image(through_gate, image, channel)
                for at in _places(x, image, first, channel):
                    centred = load(x, at) - mean
                    dz = _before_activation(load(dy, at) * factor + extra, centred * scale + bias, act)
                    store(dx, at, dz)
                    d_bias += dz
                    d_scale += dz * centred
                _add(sums[part, 0], block, d_bias)
                _add(sums[part, 1], block, d_scale)


@kernel
def _undo_normalisation(
    part: int, start: int, stop: int, x: Activations, affine: Floats, through: Floats, dx: Activations
) -> None:
    _, pixels, channels = x.shape
    for image in range(start, stop):
        for first in range(0, pixels, ROWS):
            for block in range(0, channels, LANES):
                channel = block_start(block, channels)
                (mean, scale, _), done = _coefficients(affine, channel), block - channel
                by_mean, by_variance = load(through[0], channel), load(through[1], channel)
                for at in _places(x, image, first, channel):
                    dz = load(dx, at)
                    finished = (dz - by_mean - (load(x, at) - mean) * by_variance) * scale
                    store(dx, at, _unless_done(finished, done, dz))


@kernel
def _unless_done(value: Vector, done: int, otherwise: Vector) -> Vector:
    """The last block's first `done` lanes are also the block's before it, and must not change twice."""
    return where_less(lane_numbers(), done, otherwise, value)


@kernel
def _places(x: Activations, image: int, first: int, channel: int) -> range:
    """Of one block of channels in the next ROWS pixels."""
    _, pixels, channels = x.shape
    corner = (image * pixels + first) * channels + channel
    return range(corner, corner + min(ROWS, pixels - first) * channels, channels)


@kernel
def _coefficients(affine: Floats, channel: int) -> tuple[Vector, Vector, Vector]:
    return load(affine[MEAN], channel), load(affine[SCALE], channel), load(affine[BIAS], channel)


@kernel
def _of_image(values: Floats, image: int, channel: int) -> Vector:
    """Without squeeze-excite, one row serves every image."""
    return load(values[min(image, len(values) - 1)], channel)


@kernel
def _add(sums: Floats, block: int, value: Vector) -> None:
    store(sums, block, load(sums, block) + value)


@kernel
def _activated(z: Vector, act: Act) -> Vector:
    silu, least, most = act
    return z * _sigmoid(z) if silu else _clamp(z, least, most)


@kernel
def _before_activation(dy: Vector, z: Vector, act: Act) -> Vector:
    silu, least, most = act
    if silu:
        sigmoid = _sigmoid(z)
        return dy * sigmoid * (1 + z * (1 - sigmoid))
    return where_less(least, z, where_less(z, most, dy, 0), 0)


@kernel
def _clamp(z: Vector, least: float, most: float) -> Vector:
    raised = where_less(z, least, least, z)  # NaN stays NaN
    return where_less(most, raised, most, raised)


@kernel
def _sigmoid(z: Vector) -> Vector:
    """exp(-z) is 2**whole * 2**rest, and with |rest| <= 0.5 a minimax quartic comes within 3e-6 of that."""
    power = _clamp(z * -LOG2_E, -60.0, 60.0)
    rounded = power + ROUNDER
    rest = power - (rounded - ROUNDER)
    quartic = 1 + rest * (0.6931242 + rest * (0.240241 + rest * (0.0559064 + rest * 0.0095829)))
    return 1 / (1 + quartic * two_to_the(rounded))
