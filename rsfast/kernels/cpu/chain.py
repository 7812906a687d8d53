"""The chain on a CPU. One thread takes an image through every stage while it is in that core's cache.

Memory sees the stored pixels read once and the batch written once, CutMix included. In between, an image
lies on a *canvas*: float32 lines of interleaved bands, surrounded by black. Per-band values are repeated
along a line, so that loops run over plain lines and vectorise whatever the band count.

Numba widens a float32 that meets a Python number, hence all the `f32` casts. An index is made unsigned
where the test for a negative one would stop vectorisation.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy.typing import NDArray
from torch import Tensor

from rsfast.kernels import columns
from rsfast.kernels.chain import FLAT_SPAN, LUMA
from rsfast.kernels.cpu.threads import KERNEL_OPTIONS, Floats, serial, share_out, team
from rsfast.kernels.cpu.vectors import Vector, loading, prefetch_for_write, shuffling, store
from rsfast.kernels.raw_batch import RawBatch

BORDER = 2  # black lines above and below a canvas, and black pixels at either side
CACHE_LINE = 16  # in floats
LANES = 4  # pixels, or bands, that are sampled at once

_load_four, _load_eight = loading(LANES), loading(2 * LANES)
_join_eights, _join_sixteens = shuffling(range(16)), shuffling(range(32))
# For four RGB pixels. Each has eight lanes, which start with its left tap and its right one.
_PIXELS_AND_BANDS = [divmod(lane % 12, 3) for lane in range(16)]
_left_taps = shuffling(8 * pixel + band for pixel, band in _PIXELS_AND_BANDS)
_right_taps = shuffling(8 * pixel + band + 3 for pixel, band in _PIXELS_AND_BANDS)
_for_each_band = shuffling(pixel for pixel, _ in _PIXELS_AND_BANDS)
_for_each_tap = shuffling(lane // 8 for lane in range(32))

Size = tuple[int, int, int]  # height, width, bands


class _Source(NamedTuple):
    buffer: NDArray[Any]
    offsets: NDArray[np.int64]
    low: Floats  # a line of it
    gain: Floats

    @classmethod
    def of(cls, raw: RawBatch, low: Tensor, gain: Tensor) -> "_Source":
        lines = (np.tile(per_band.numpy(), raw.shape[1]) for per_band in (low, gain))
        return cls(raw.buffer.numpy(), raw.offsets.numpy(), *lines)


class _Scratch(NamedTuple):
    """One thread's canvases or, with one more axis in front, every thread's."""

    uncropped: Floats  # without lines when there is no crop
    upright: Floats
    rotated: Floats
    lines: Floats  # four of them


class _Axis(NamedTuple):
    """One coordinate of a warp's source, as a clamped affine function of the offset from the centre."""

    per_x: f32
    per_y: f32
    centre: f32
    least: f32
    most: f32


def scale(raw: RawBatch, low: Tensor, gain: Tensor) -> Tensor:
    out = _empty_batch(len(raw.offsets), raw.shape)
    _scale_batch(team(), _Source.of(raw, low, gain), out)
    return torch.from_numpy(out).view(-1, *raw.shape)


def augment(
    raw: RawBatch, table: Tensor, low: Tensor, gain: Tensor, crop_size: tuple[int, int] | None, rgb: bool
) -> Tensor:
    height, width, bands = size = (*(crop_size or raw.shape[:2]), raw.shape[2])
    threads, out = team(), _empty_batch(len(table), size)
    uncropped = _canvases(threads, *raw.shape) if crop_size else np.empty((threads, 0, 0), f32)
    scratch = _Scratch(uncropped, *(_canvases(threads, lines, width, bands) for lines in (height, height, 0)))
    _augment_batch(threads, _Source.of(raw, low, gain), table.numpy(), size, rgb, scratch, out)
    return torch.from_numpy(out).view(-1, *size)


def _empty_batch(count: int, size: Size) -> Floats:
    """NumPy asks for huge pages and PyTorch does not; faulting in small ones costs more than the chain."""
    return np.empty((count, size[0], size[1] * size[2]), f32)


def _canvases(count: int, height: int, width: int, bands: int) -> Floats:
    """Pixels start each line, on a cache line. The black left of them is the end of the line before."""
    pitch = -(-((width + 2 * BORDER) * bands + LANES) // CACHE_LINE) * CACHE_LINE
    values = count * (height + 2 * BORDER) * pitch
    memory = np.empty(values + CACHE_LINE, f32)
    start = -(memory.ctypes.data // memory.itemsize) % CACHE_LINE
    return memory[start : start + values].reshape(count, -1, pitch)


_nan_safe_kernel = numba.njit(fastmath=False, **KERNEL_OPTIONS)
_kernel = numba.njit(fastmath={"contract", "nnan", "ninf", "nsz"}, **KERNEL_OPTIONS)


@serial
def _scale_batch(threads: int, source: _Source, out: Floats) -> None:
    share_out(threads, _scale_images, len(out), (source, out))


@serial
def _augment_batch(
    threads: int, source: _Source, table: Floats, size: Size, rgb: bool, scratch: _Scratch, out: Floats
) -> None:
    share_out(threads, _augment_images, len(out), (source, table, size, rgb, scratch, out))


@_kernel
def _scale_images(part: int, start: int, stop: int, source: _Source, out: Floats) -> None:
    for index in range(start, stop):
        _load(source, index, out[index], 0, out.shape[1])


@_kernel
def _augment_images(
    part: int,
    start: int,
    stop: int,
    source: _Source,
    table: Floats,
    size: Size,
    rgb: bool,
    shared: _Scratch,
    out: Floats,
) -> None:
    scratch = _Scratch(shared.uncropped[part], shared.upright[part], shared.rotated[part], shared.lines[part])
    for canvas in scratch:
        canvas.fill(0)
    for index in range(start, stop):
        row, image = table[index], scratch.upright[BORDER:-BORDER]
        if len(scratch.uncropped):
            _load_cropped(source, index, row, size, scratch)
        else:
            _load(source, index, image, 0, len(image))
        _jitter(image, size, row, rgb, scratch.lines[0])
        if row[columns.SIN] != 0 or row[columns.COS] != 1:
            _rotate(scratch, size, row)
            image = scratch.rotated[BORDER:-BORDER]
        if rgb and row[columns.GRAYSCALE]:
            _grayscale(image, size[1])
        following = (index + 1) % len(table)
        _finish(image, size, row, table[following], scratch.lines, out[index], out[following])


@_nan_safe_kernel
def _load(source: _Source, index: int, image: Floats, top: int, bottom: int) -> None:
    buffer, offsets, low, gain = source
    for y in range(top, bottom):
        stored, line = buffer[offsets[index] + y * len(low) :], image[y]
        for i in range(len(low)):
            value = (f32(stored[i]) - low[i]) * gain[i]
            value = value if value > f32(0) else f32(0)  # NaN fails the comparison
            line[i] = value if value < f32(1) else f32(1)


@_kernel
def _load_cropped(source: _Source, index: int, row: Floats, size: Size, scratch: _Scratch) -> None:
    height, width, bands = size
    uncropped = scratch.uncropped[BORDER:-BORDER]
    top, bottom = _window(row[columns.CROP_TOP], row[columns.CROP_HEIGHT], len(uncropped))
    left, right = _window(row[columns.CROP_LEFT], row[columns.CROP_WIDTH], len(source.low) // bands)
    _load(source, index, uncropped, top, bottom)
    y = _Axis(f32(0), f32((bottom - top) / height), f32((top + bottom - 1) / 2), f32(top), f32(bottom - 1))
    x = _Axis(f32((right - left) / width), f32(0), f32((left + right - 1) / 2), f32(left), f32(right - 1))
    _warp(scratch.uncropped, scratch.upright[BORDER:-BORDER], size, y, x, scratch.lines)


@_kernel
def _window(start: f32, length: f32, limit: int) -> tuple[int, int]:
    """Kept within the image, so that a table drawn for another size cannot reach other memory."""
    return min(int(start), limit - 1), min(int(start + length), limit)


@_kernel
def _jitter(image: Floats, size: Size, row: Floats, rgb: bool, totals: Floats) -> None:
    height, width, bands = size
    brightness, contrast = row[columns.BRIGHTNESS], row[columns.CONTRAST]
    saturation, turns = row[columns.SATURATION], row[columns.HUE]
    if brightness == 1 and contrast == 1 and saturation == 1 and turns == 0:
        return
    for i in range(width * bands):
        totals[i] = 0
    for y in range(height):
        for i in range(width * bands):
            totals[i] += _unit(image[y, i] * brightness)
    total = 0.0
    for x in range(width):
        for band in range(bands):
            total += totals[x * bands + band] * (LUMA[band] if rgb else 1 / bands)
    lift = f32(total / (height * width)) * (f32(1) - contrast)

    for y in range(height):
        line = image[y]
        for i in range(width * bands):
            line[i] = _unit(_unit(line[i] * brightness) * contrast + lift)
        if rgb and saturation != 1:
            _saturate(line, width, saturation)
        if rgb and turns != 0:
            _turn_hue(line, width, turns)


@_kernel
def _saturate(line: Floats, width: int, factor: f32) -> None:
    for x in range(width):
        red, green, blue = line[3 * x], line[3 * x + 1], line[3 * x + 2]
        grey = (f32(LUMA[0]) * red + f32(LUMA[1]) * green + f32(LUMA[2]) * blue) * (f32(1) - factor)
        line[3 * x] = _unit(red * factor + grey)
        line[3 * x + 1] = _unit(green * factor + grey)
        line[3 * x + 2] = _unit(blue * factor + grey)


@_kernel
def _turn_hue(line: Floats, width: int, turns: f32) -> None:
    for x in range(width):
        red, green, blue = line[3 * x], line[3 * x + 1], line[3 * x + 2]
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        sixths = blue - red + f32(2) * chroma if value == green else red - green + f32(4) * chroma
        sixths = green - blue if value == red else sixths
        sixths = sixths / max(chroma, f32(1e-12)) + f32(6) * turns
        line[3 * x] = value - chroma * _fade(sixths)
        line[3 * x + 1] = value - chroma * _fade(sixths - f32(2))
        line[3 * x + 2] = value - chroma * _fade(sixths - f32(4))


@_kernel
def _fade(sixths: f32) -> f32:
    """How much of the chroma a primary loses when the hue is this far from it round the wheel."""
    return _unit(abs(sixths - f32(6) * np.rint(sixths * f32(1 / 6))) - f32(1))


@_kernel
def _grayscale(image: Floats, width: int) -> None:
    for y in range(len(image)):
        _saturate(image[y], width, f32(0))


@_kernel
def _rotate(scratch: _Scratch, size: Size, row: Floats) -> None:
    height, width, _ = size
    cos, sin = row[columns.COS], row[columns.SIN]
    if row[columns.HORIZONTAL_FLIP] != row[columns.VERTICAL_FLIP]:
        sin = -sin  # the flips are put off until `_finish`, and a mirror reverses a turn
    y = _Axis(sin, cos, f32((height - 1) / 2), f32(-1), f32(height))
    x = _Axis(cos, -sin, f32((width - 1) / 2), f32(-1), f32(width))
    _warp(scratch.upright, scratch.rotated[BORDER:-BORDER], size, y, x, scratch.lines)


@_kernel
def _warp(canvas: Floats, image: Floats, size: Size, y_axis: _Axis, x_axis: _Axis, lines: Floats) -> None:
    """Fill `image` with bilinear samples of a canvas."""
    height, width, bands = size
    pitch = canvas.shape[1]
    corners, down, across = lines[0].view(np.int32), lines[1], lines[2]
    grouped = width // LANES * LANES if bands == 3 else 0  # the pixels that go several at a time
    for y in range(height):
        _locate(y, size, y_axis, x_axis, np.int32(pitch), np.int32(bands), corners, down, across)
        line = image[y]
        for x in range(0, grouped, LANES):
            _sample_triples(canvas, corners, pitch, across, down, line, x)
        # The last bands go first, since their spare lanes spill into the next pixel's first bands.
        for band in range((bands - 1) // LANES * LANES, -1, -LANES):
            for x in range(grouped, width):
                _sample_bands(
                    canvas, corners[x] + band, bands, pitch, across[x], down[x], line, x * bands + band
                )
        for lane in range(LANES):
            line[width * bands + lane] = 0


@_kernel
def _sample_bands(
    source: Floats, corner: int, right: int, below: int, across: f32, down: f32, target: Floats, at: int
) -> None:
    """LANES bands of one pixel. The store may spill past its last band, so fill a line from left to right."""
    left_taps = _lerp(_load_four(source, corner), _load_four(source, corner + below), down)
    right_taps = _lerp(_load_four(source, corner + right), _load_four(source, corner + right + below), down)
    store(target, at, _lerp(left_taps, right_taps, across))


@_kernel
def _sample_triples(
    source: Floats,
    corners: NDArray[np.int32],
    below: int,
    across: Floats,
    down: Floats,
    target: Floats,
    x: int,
) -> None:
    """LANES pixels of three bands, from `x` on. Plain loads do, since a pixel's bands lie side by side."""
    downs, acrosses, tops = _load_four(down, x), _load_four(across, x), corners[x:]
    taps = _lerp(_taps(source, tops, 0), _taps(source, tops, below), _for_each_tap(downs, downs))
    pixels = _lerp(_left_taps(taps, taps), _right_taps(taps, taps), _for_each_band(acrosses, acrosses))
    store(target, 3 * x, pixels)


@_kernel
def _taps(source: Floats, corners: NDArray[np.int32], step: int) -> Vector:
    first = _join_eights(_load_eight(source, corners[0] + step), _load_eight(source, corners[1] + step))
    second = _join_eights(_load_eight(source, corners[2] + step), _load_eight(source, corners[3] + step))
    return _join_sixteens(first, second)


@_kernel
def _lerp(start: Vector, end: Vector, weight: Vector) -> Vector:
    return start + (end - start) * weight


@_kernel
def _locate(
    y: int, size: Size, y_axis: _Axis, x_axis: _Axis, pitch: np.int32, bands: np.int32,
    corners: NDArray[np.int32], down: Floats, across: Floats,
) -> None:  # fmt: skip
    """Each pixel's top left tap and its neighbours' weights. Strides of int32 halve the vector work."""
    height, width, _ = size
    offset_y = f32(y) - f32((height - 1) / 2)
    for x in range(width):
        offset_x = f32(np.int32(x)) - f32((width - 1) / 2)
        source_y, source_x = _position(y_axis, offset_x, offset_y), _position(x_axis, offset_x, offset_y)
        top, left = np.floor(source_y), np.floor(source_x)
        corners[x] = (np.int32(top) + BORDER) * pitch + np.int32(left) * bands
        down[x], across[x] = source_y - top, source_x - left


@_kernel
def _position(axis: _Axis, x: f32, y: f32) -> f32:
    return min(max(axis.per_x * x + (axis.per_y * y + axis.centre), axis.least), axis.most)


@_kernel
def _finish(
    image: Floats, size: Size, row: Floats, next_row: Floats, lines: Floats, out: Floats, next_out: Floats
) -> None:
    """Blur, flips and auto-contrast, which commute, and then CutMix: a line at a time, into the batch."""
    height, width, bands = size
    least, gain, spare, blurred = lines[0], lines[1], lines[2], lines[3]
    for i in range(width * bands):
        least[i], gain[i] = 0, 1
    if row[columns.AUTO_CONTRAST]:
        _fit_contrast(image, size, least, gain)
    taps = _gaussian(row[columns.BLUR_SIGMA])
    for y in range(height):
        # Memory fetches the next line of the batch while this one is computed.
        for i in range(0, width * bands, CACHE_LINE):
            prefetch_for_write(out, (y + 1) * width * bands + i)
        source_y = height - 1 - y if row[columns.VERTICAL_FLIP] else y
        line = image[source_y]
        if taps[1]:
            _blur_line(image, size, source_y, taps, spare, blurred)
            line = blurred
        if row[columns.HORIZONTAL_FLIP]:
            _mirror(line, width, bands, spare)
            line = spare
        start, stop = _box_span(row, y, size)
        _write(line, least, gain, out[y], 0, start)
        _write(line, least, gain, out[y], stop, width * bands)
        start, stop = _box_span(next_row, y, size)
        _write(line, least, gain, next_out[y], start, stop)


@_kernel
def _fit_contrast(image: Floats, size: Size, least: Floats, gain: Floats) -> None:
    height, width, bands = size
    most = gain
    for i in range(width * bands):
        least[i] = most[i] = image[0, i]
    for y in range(height):
        for i in range(width * bands):
            least[i], most[i] = min(least[i], image[y, i]), max(most[i], image[y, i])
    for band in range(bands):
        low, high = f32(1), f32(0)
        for i in range(band, width * bands, bands):
            low, high = min(low, least[i]), max(high, most[i])
        if high - low <= f32(FLAT_SPAN):
            low, high = f32(0), f32(1)
        for i in range(band, width * bands, bands):
            least[i], gain[i] = low, f32(1) / (high - low)


@_kernel
def _gaussian(sigma: f32) -> tuple[f32, f32, f32]:
    """The taps at distances 0, 1 and 2. Below a sigma of 0.15 the outer ones are lost in rounding."""
    near = np.exp(f32(-0.5) / (sigma * sigma)) if sigma > 0.15 else f32(0)
    far = near**4 if near > 1e-4 else f32(0)  # or it would be subnormal, which is slow
    centre = f32(1) / (f32(1) + f32(2) * (near + far))
    return centre, near * centre, far * centre


@_kernel
def _blur_line(image: Floats, size: Size, y: int, taps: tuple[f32, ...], padded: Floats, out: Floats) -> None:
    height, width, bands = size
    centre, near, far = taps
    a, b, c = image[_reflect(y - 2, height)], image[_reflect(y - 1, height)], image[y]
    d, e, inner = image[_reflect(y + 1, height)], image[_reflect(y + 2, height)], padded[2 * bands :]
    for i in range(width * bands):
        inner[i] = centre * c[i] + near * (b[i] + d[i]) + far * (a[i] + e[i])
    for x in (-2, -1, width, width + 1):
        for band in range(bands):
            padded[(x + 2) * bands + band] = inner[_reflect(x, width) * bands + band]
    a, b, c, d, e = padded, padded[bands:], inner, inner[bands:], inner[2 * bands :]
    for i in range(width * bands):
        out[i] = centre * c[i] + near * (b[i] + d[i]) + far * (a[i] + e[i])


@_kernel
def _mirror(line: Floats, width: int, bands: int, out: Floats) -> None:
    if bands == 3:  # with a constant stride the plain loop vectorises
        for x in range(width):
            for band in range(3):
                out[3 * x + band] = line[np.uint64(3 * (width - 1 - x) + band)]
        return
    for x in range(width):
        for band in range(0, bands, LANES):  # a sample with no weight on its neighbours is a copy
            _sample_bands(line, (width - 1 - x) * bands + band, 0, 0, f32(0), f32(0), out, x * bands + band)


@_kernel
def _box_span(row: Floats, y: int, size: Size) -> tuple[int, int]:
    if not row[columns.BOX_TOP] <= y < row[columns.BOX_BOTTOM]:
        return 0, 0
    _, width, bands = size
    return min(int(row[columns.BOX_LEFT]), width) * bands, min(int(row[columns.BOX_RIGHT]), width) * bands


@_kernel
def _write(line: Floats, least: Floats, gain: Floats, out: Floats, start: int, stop: int) -> None:
    for i in range(np.uint64(start), np.uint64(stop)):
        out[i] = _unit((line[i] - least[i]) * gain[i])


@_kernel
def _reflect(index: int, length: int) -> int:
    last = length - 1
    return min(abs(last - abs(last - abs(index))), last)


@_kernel
def _unit(value: f32) -> f32:
    return min(max(value, f32(0)), f32(1))
