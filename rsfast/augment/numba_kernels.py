"""The chain on a CPU. One thread takes an image through every stage while it is in that core's cache.

Memory sees the stored pixels read once and the batch written once, CutMix included. In between, an image
lies on a *canvas*: float32 rows of interleaved bands, with black to their right and in the rows above and
below. Per-band values are repeated along a row, so loops run over plain rows whatever the band count.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy.typing import NDArray
from torch import Tensor

from rsfast.augment import columns
from rsfast.augment.reference import BLUR_RADIUS, FLAT_SPAN, LUMA
from rsfast.augment.threads import run_on_threads
from rsfast.data.raw import RawBatch

LANES = 4  # bands interpolated by one instruction
BORDER = 2  # black rows above and below a canvas
CACHE_LINE = 16  # in floats
VALUES_PER_TASK = 100_000  # enough work to hide a call from Python

Floats = NDArray[np.float32]
Size = tuple[int, int, int]  # height, width, bands


def scale(raw: RawBatch, low: Tensor, gain: Tensor) -> Tensor:
    height, width, _ = raw.shape
    out = np.empty((len(raw.offsets), *raw.shape), f32)
    stored = _stored(raw, low, gain)
    tasks = _tasks(out)
    queue = iter(tasks)

    def work() -> None:
        for start, stop in queue:
            _scale_images(*stored, out.reshape(len(out), height, -1), start, stop)

    run_on_threads(work, len(tasks))
    return torch.from_numpy(out)


def augment(
    raw: RawBatch, table: Tensor, low: Tensor, gain: Tensor, crop_size: tuple[int, int] | None, rgb: bool
) -> Tensor:
    size = (*(crop_size or raw.shape[:2]), raw.shape[2])
    # NumPy asks for huge pages and PyTorch does not; faulting in small ones costs more than the chain.
    out = np.empty((len(table), *size), f32)
    stored, rows = _stored(raw, low, gain), table.numpy()
    tasks = _tasks(out)
    queue = iter(tasks)

    def work() -> None:
        canvas, spare = _canvas(size), _canvas(size)
        uncropped = _canvas(raw.shape) if crop_size else canvas
        lines = _canvas((0, size[1] + 2 * BLUR_RADIUS, size[2]))
        for start, stop in queue:
            _augment_images(
                *stored, rows, tuple(raw.shape), size, bool(crop_size), rgb,
                uncropped, canvas, spare, lines, out.reshape(len(out), size[0], -1), start, stop,
            )  # fmt: skip

    run_on_threads(work, len(tasks))
    return torch.from_numpy(out)


def _stored(raw: RawBatch, low: Tensor, gain: Tensor) -> tuple[NDArray[Any], ...]:
    width = raw.shape[1]
    return raw.buffer.numpy(), raw.offsets.numpy(), np.tile(low.numpy(), width), np.tile(gain.numpy(), width)


def _tasks(out: Floats) -> list[tuple[int, int]]:
    step = -(-VALUES_PER_TASK // int(np.prod(out.shape[1:])))
    return [(start, min(start + step, len(out))) for start in range(0, len(out), step)]


def _canvas(size: Size) -> Floats:
    height, width, bands = size
    # Two black pixels end a row, and one more is the next row's left neighbour.
    pitch = -(-((width + 3) * bands + LANES) // CACHE_LINE) * CACHE_LINE
    values = (height + 2 * BORDER) * pitch
    memory = np.zeros(values + CACHE_LINE, f32)
    start = -(memory.ctypes.data // memory.itemsize) % CACHE_LINE
    return memory[start : start + values].reshape(-1, pitch)


def _kernel(nan_free: bool = True) -> Callable[[Callable[..., Any]], Any]:
    # Without reference counting a slice is free; these kernels allocate nothing.
    fastmath = {"contract", "nnan", "ninf", "nsz"} if nan_free else False
    return numba.njit(
        cache=True, nogil=True, fastmath=fastmath, error_model="numpy", _nrt=False, no_cfunc_wrapper=True
    )


@_kernel()
def _scale_images(
    buffer: NDArray[Any], offsets: NDArray[np.int64], low: Floats, gain: Floats, out: Floats, start: int,
    stop: int,
) -> None:  # fmt: skip
    for index in range(start, stop):
        _load(buffer[offsets[index] :], low, gain, out[index])


@_kernel()
def _augment_images(
    buffer: NDArray[Any], offsets: NDArray[np.int64], low: Floats, gain: Floats, table: Floats,
    stored_size: Size, size: Size, crop: bool, rgb: bool,
    uncropped: Floats, canvas: Floats, spare: Floats, lines: Floats, out: Floats, start: int, stop: int,
) -> None:  # fmt: skip
    height, width, bands = size
    for index in range(start, stop):
        row = table[index]
        image = canvas[BORDER:-BORDER]
        _load(buffer[offsets[index] :], low, gain, uncropped[BORDER:-BORDER])
        if crop:
            top, left = row[columns.CROP_TOP], row[columns.CROP_LEFT]
            tall, wide = row[columns.CROP_HEIGHT], row[columns.CROP_WIDTH]
            step_y, step_x = tall / f32(height), wide / f32(width)
            along_y = f32(0), step_y, top + (tall - f32(1)) / f32(2), top, top + tall - f32(1)
            along_x = step_x, f32(0), left + (wide - f32(1)) / f32(2), left, left + wide - f32(1)
            _warp(uncropped, image, size, along_y, along_x, lines)
        _jitter(image, size, row, rgb, lines[0])

        cos, sin = row[columns.COS], row[columns.SIN]
        sign_x = f32(1) - f32(2) * row[columns.HORIZONTAL_FLIP]
        sign_y = f32(1) - f32(2) * row[columns.VERTICAL_FLIP]
        if sin != 0 or cos != 1 or sign_x < 0 or sign_y < 0:
            image = spare[BORDER:-BORDER]
            along_y = sign_y * sin, sign_y * cos, f32((height - 1) / 2), f32(-1), f32(height)
            along_x = sign_x * cos, -sign_x * sin, f32((width - 1) / 2), f32(-1), f32(width)
            _warp(canvas, image, size, along_y, along_x, lines)
        if rgb and row[columns.GRAYSCALE]:
            _grayscale(image, width)
        following = (index + 1) % len(table)
        _finish(image, size, row, table[following], lines, out[index], out[following])


@_kernel(nan_free=False)
def _load(stored: NDArray[Any], low: Floats, gain: Floats, image: Floats) -> None:
    for y in range(len(image)):
        line = stored[y * len(low) :]
        for i in range(len(low)):
            value = (f32(line[i]) - low[i]) * gain[i]
            value = value if value > 0 else f32(0)  # NaN fails the comparison
            image[y, i] = value if value < 1 else f32(1)


@_kernel()
def _unit(value: f32) -> f32:
    value = value if value > f32(0) else f32(0)
    return value if value < f32(1) else f32(1)


@_kernel()
def _luma(red: f32, green: f32, blue: f32) -> f32:
    return f32(LUMA[0]) * red + f32(LUMA[1]) * green + f32(LUMA[2]) * blue


@_kernel()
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
        if rgb:
            _tint(line, width, saturation, turns)


@_kernel()
def _tint(line: Floats, width: int, saturation: f32, turns: f32) -> None:
    for x in range(width):
        red, green, blue = line[3 * x], line[3 * x + 1], line[3 * x + 2]
        grey = _luma(red, green, blue) * (f32(1) - saturation)
        red = _unit(red * saturation + grey)
        green = _unit(green * saturation + grey)
        blue = _unit(blue * saturation + grey)
        if turns != 0:
            value = max(red, green, blue)
            chroma = value - min(red, green, blue)
            sixths = red - green + f32(4) * chroma
            sixths = blue - red + f32(2) * chroma if value == green else sixths
            sixths = green - blue if value == red else sixths
            sixths = sixths / max(chroma, f32(1e-12)) + f32(6) * turns
            red = value - chroma * _hue_ramp(sixths + f32(5))
            green = value - chroma * _hue_ramp(sixths + f32(3))
            blue = value - chroma * _hue_ramp(sixths + f32(1))
        line[3 * x], line[3 * x + 1], line[3 * x + 2] = red, green, blue


@_kernel()
def _hue_ramp(sixths: f32) -> f32:
    phase = sixths - f32(6) * np.floor(sixths * f32(1 / 6))
    return _unit(min(phase, f32(4) - phase))


@_kernel()
def _grayscale(image: Floats, width: int) -> None:
    for y in range(len(image)):
        line = image[y]
        for x in range(width):
            grey = _luma(line[3 * x], line[3 * x + 1], line[3 * x + 2])
            line[3 * x], line[3 * x + 1], line[3 * x + 2] = grey, grey, grey


@_kernel()
def _warp(
    canvas: Floats,
    image: Floats,
    size: Size,
    along_y: tuple[f32, ...],
    along_x: tuple[f32, ...],
    lines: Floats,
) -> None:
    """Sample a canvas bilinearly."""
    height, width, bands = size
    pitch = canvas.shape[1]
    corners, down, across = lines[0].view(np.int32), lines[1], lines[2]
    for y in range(height):
        from_centre_y = f32(y) - f32((height - 1) / 2)
        for x in range(width):
            from_centre_x = f32(np.int32(x)) - f32((width - 1) / 2)
            source_y = _position(along_y, from_centre_x, from_centre_y)
            source_x = _position(along_x, from_centre_x, from_centre_y)
            top, left = np.floor(source_y), np.floor(source_x)
            corners[x] = (np.int32(top) + BORDER) * pitch + np.int32(left) * bands
            down[x], across[x] = source_y - top, source_x - left
        line = image[y]
        if bands <= LANES:
            for x in range(width):
                _interpolate(canvas, corners[x], bands, pitch, across[x], down[x], line, x * bands)
        else:
            for x in range(width):
                for band in range(0, bands, LANES):
                    _interpolate(
                        canvas, corners[x] + band, bands, pitch, across[x], down[x], line, x * bands + band
                    )
        for lane in range(LANES):
            line[width * bands + lane] = 0


@_kernel()
def _position(along: tuple[f32, ...], x: f32, y: f32) -> f32:
    per_x, per_y, centre, least, most = along
    return min(max(per_x * x + (per_y * y + centre), least), most)


@intrinsic
def _interpolate(
    _: Any, source: Any, corner: Any, right: Any, below: Any, across: Any, down: Any, target: Any, at: Any
) -> tuple[Any, Callable[..., None]]:
    """`target[at:][:LANES]` = the bilinear blend of four runs of LANES values in `source`.

    LLVM would vectorise across pixels, with twelve gathers; a pixel's bands need four plain loads.
    """
    index = numba.int64
    signature = numba.void(source, index, index, index, numba.float32, numba.float32, target, index)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        source_value, corner, right, below, across, down, target_value, at = arguments
        vector = ir.VectorType(ir.FloatType(), LANES)
        flags = ("contract",)

        def address(kind: Any, array: ir.Value, offset: ir.Value) -> ir.Value:
            data = context.make_array(kind)(context, builder, array).data
            return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())

        def lerp(start: ir.Value, end: ir.Value, weight: ir.Value) -> ir.Value:
            weights = vector(ir.Undefined)
            for lane in range(LANES):
                weights = builder.insert_element(weights, weight, ir.IntType(32)(lane))
            return builder.fadd(
                start, builder.fmul(builder.fsub(end, start), weights, flags=flags), flags=flags
            )

        def along_row(left: ir.Value) -> ir.Value:
            ends = left, builder.add(left, right)
            start, end = (builder.load(address(source, source_value, each), align=4) for each in ends)
            return lerp(start, end, across)

        blend = lerp(along_row(corner), along_row(builder.add(corner, below)), down)
        builder.store(blend, address(target, target_value, at), align=4)

    return signature, generate


@_kernel()
def _finish(
    image: Floats, size: Size, row: Floats, next_row: Floats, lines: Floats, out: Floats, next_out: Floats
) -> None:
    """Blur, auto-contrast (which commutes with it) and CutMix, a line at a time."""
    height, width, bands = size
    least, gain, padded, blurred = lines[0], lines[1], lines[2], lines[3]
    _measure_contrast(image, size, row[columns.AUTO_CONTRAST] != 0, least, gain)
    sigma = row[columns.BLUR_SIGMA]
    near = np.exp(f32(-0.5) / (sigma * sigma)) if sigma else f32(0)
    near = near if near > 1e-8 else f32(0)
    far = near * near * near * near
    centre = f32(1) / (f32(1) + f32(2) * (near + far))
    for y in range(height):
        line = image[y]
        if near:
            _blur_line(image, size, y, (centre, near * centre, far * centre), padded, blurred)
            line = blurred
        start, stop = _box_span(row, y, bands)
        _write(line, least, gain, out[y], 0, start)
        _write(line, least, gain, out[y], stop, width * bands)
        start, stop = _box_span(next_row, y, bands)
        _write(line, least, gain, next_out[y], start, stop)


@_kernel()
def _measure_contrast(image: Floats, size: Size, stretch: bool, least: Floats, gain: Floats) -> None:
    height, width, bands = size
    most = gain
    for i in range(width * bands):
        least[i], most[i] = (1, 0) if stretch else (0, 1)
    if not stretch:
        return
    for y in range(height):
        for i in range(width * bands):
            least[i], most[i] = min(least[i], image[y, i]), max(most[i], image[y, i])
    for band in range(bands):
        low, high = f32(1), f32(0)
        for x in range(width):
            low, high = min(low, least[x * bands + band]), max(high, most[x * bands + band])
        if high - low <= f32(FLAT_SPAN):
            low, high = f32(0), f32(1)
        for x in range(width):
            least[x * bands + band], gain[x * bands + band] = low, f32(1) / (high - low)


@_kernel()
def _blur_line(
    image: Floats, size: Size, y: int, taps: tuple[f32, ...], padded: Floats, blurred: Floats
) -> None:
    height, width, bands = size
    inner = padded[2 * bands :]
    _five_taps(
        image[_reflect(y - 2, height)], image[_reflect(y - 1, height)], image[y],
        image[_reflect(y + 1, height)], image[_reflect(y + 2, height)], taps, inner[: width * bands],
    )  # fmt: skip
    for x in (-2, -1, width, width + 1):
        for band in range(bands):
            padded[(x + 2) * bands + band] = inner[_reflect(x, width) * bands + band]
    _five_taps(
        padded, padded[bands:], inner, inner[bands:], inner[2 * bands :], taps, blurred[: width * bands]
    )


@_kernel()
def _five_taps(
    a: Floats, b: Floats, c: Floats, d: Floats, e: Floats, taps: tuple[f32, ...], out: Floats
) -> None:
    centre, near, far = taps
    for i in range(len(out)):
        out[i] = centre * c[i] + near * (b[i] + d[i]) + far * (a[i] + e[i])


@_kernel()
def _reflect(index: int, length: int) -> int:
    return max(length - 1 - abs(length - 1 - abs(index)), 0)


@_kernel()
def _box_span(row: Floats, y: int, bands: int) -> tuple[int, int]:
    if row[columns.BOX_TOP] <= y < row[columns.BOX_BOTTOM]:
        return int(row[columns.BOX_LEFT]) * bands, int(row[columns.BOX_RIGHT]) * bands
    return 0, 0


@_kernel()
def _write(line: Floats, least: Floats, gain: Floats, out: Floats, start: int, stop: int) -> None:
    for i in range(np.uint64(start), np.uint64(stop)):
        out[i] = _unit((line[i] - least[i]) * gain[i])
