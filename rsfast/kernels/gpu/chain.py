"""The chain on a GPU, in three launches. Each one needs the whole image's result from the one before:

1. `_sum_grey` reads the stored pixels for the mean that contrast pivots on;
2. `_warp` reads them again, jitters, flips, rotates and greys them into planes, and notes their extremes;
3. `_finish` blurs and stretches those planes and writes the batch, CutMix included.

That moves at most 14 bytes for each uint8 value. A crop adds a launch in front. Gates are branches that a
whole program takes alike, so closed ones cost next to nothing. Sizes are compile-time constants.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rsfast.kernels import chain as reference
from rsfast.kernels import columns
from rsfast.kernels.raw_batch import RawBatch

BLOCK = tl.constexpr(1024)  # values for each program of an elementwise kernel
PARTS = tl.constexpr(16)  # partial sums for each image; atomic additions would not be reproducible
TILE_HEIGHT, TILE_WIDTH = tl.constexpr(32), tl.constexpr(16)  # of `_warp`
STRIP_HEIGHT, STRIP_VALUES = tl.constexpr(16), tl.constexpr(128)  # of `_finish`

_RED, _GREEN, _BLUE = (tl.constexpr(weight) for weight in reference.LUMA)
_FLAT_SPAN = tl.constexpr(reference.FLAT_SPAN)


def scale(raw: RawBatch, low: Tensor, gain: Tensor) -> Tensor:
    height, width, bands = raw.shape
    out = low.new_empty(len(raw.offsets), *raw.shape)
    with torch.cuda.device_of(out):
        grid = triton.cdiv(height * width * bands, BLOCK.value), len(out)
        _scale[grid](raw.buffer, raw.offsets, low, gain, out, height * width * bands, bands)
    return out


def augment(
    raw: RawBatch, table: Tensor, low: Tensor, gain: Tensor, crop_size: tuple[int, int] | None, rgb: bool
) -> Tensor:
    count = len(table)
    height, width, bands = size = (*(crop_size or raw.shape[:2]), raw.shape[2])
    sums, extremes = table.new_empty(count, PARTS.value), table.new_empty(count, bands, 2)
    planes, out = table.new_empty(count, bands, height, width), table.new_empty(count, *size)
    with torch.cuda.device_of(out):
        if crop_size:
            # `out` is free until the last launch, which no longer reads the cropped pixels.
            grid = triton.cdiv(height * width * bands, BLOCK.value), count
            _crop[grid](raw.buffer, raw.offsets, low, gain, table, out, *raw.shape, height, width)
            raw, low, gain = RawBatch.of(out), torch.zeros_like(low), torch.ones_like(gain)
        source = raw.buffer, raw.offsets, low, gain, table
        _sum_grey[PARTS.value, count](*source, sums, extremes, height * width * bands, bands, rgb)
        tiles = triton.cdiv(height, TILE_HEIGHT.value) * triton.cdiv(width, TILE_WIDTH.value)
        _warp[tiles, triton.cdiv(bands, 3), count](*source, sums, extremes, planes, *size, rgb)
        strips = triton.cdiv(width * bands, STRIP_VALUES.value), triton.cdiv(height, STRIP_HEIGHT.value)
        _finish[*strips, count](planes, table, extremes, out, *size)
    return out


@triton.jit
def _scale(
    buffer: tl.tensor, offsets: tl.tensor, low: tl.tensor, gain: tl.tensor, out: tl.tensor,
    VALUES: tl.constexpr, BANDS: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = _load(buffer + tl.load(offsets + image) + at, low, gain, at % BANDS, at < VALUES)
    tl.store(out + image * VALUES + at, values, at < VALUES)


@triton.jit
def _crop(
    buffer: tl.tensor, offsets: tl.tensor, low: tl.tensor, gain: tl.tensor, table: tl.tensor, out: tl.tensor,
    STORED_HEIGHT: tl.constexpr, STORED_WIDTH: tl.constexpr, BANDS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(1).to(tl.int64)
    row = table + image * columns.COUNT
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y, x, band, wanted = at // (WIDTH * BANDS), at // BANDS % WIDTH, at % BANDS, at < HEIGHT * WIDTH * BANDS
    top, bottom, down = _neighbours(
        y, row + columns.CROP_TOP, row + columns.CROP_HEIGHT, HEIGHT, STORED_HEIGHT
    )
    left, right, across = _neighbours(
        x, row + columns.CROP_LEFT, row + columns.CROP_WIDTH, WIDTH, STORED_WIDTH
    )
    stored = buffer + tl.load(offsets + image) + band
    values = _bilinear(
        _load(stored + (top * STORED_WIDTH + left) * BANDS, low, gain, band, wanted),
        _load(stored + (top * STORED_WIDTH + right) * BANDS, low, gain, band, wanted),
        _load(stored + (bottom * STORED_WIDTH + left) * BANDS, low, gain, band, wanted),
        _load(stored + (bottom * STORED_WIDTH + right) * BANDS, low, gain, band, wanted),
        across,
        down,
    )
    tl.store(out + image * (HEIGHT * WIDTH * BANDS) + at, values, wanted)


@triton.jit
def _neighbours(
    index: tl.tensor, start_at: tl.tensor, length_at: tl.tensor, COUNT: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The two stored positions on either side of a resized one, and the second one's weight."""
    start, length = tl.load(start_at), tl.load(length_at)
    position = start + tl.minimum(tl.maximum((index + 0.5) * (length / COUNT) - 0.5, 0.0), length - 1)
    before = position.to(tl.int32)
    return tl.minimum(before, LIMIT - 1), tl.minimum(before + 1, LIMIT - 1), position - before


@triton.jit
def _sum_grey(
    buffer: tl.tensor, offsets: tl.tensor, low: tl.tensor, gain: tl.tensor, table: tl.tensor,
    sums: tl.tensor, extremes: tl.tensor, VALUES: tl.constexpr, BANDS: tl.constexpr, RGB: tl.constexpr,
) -> None:  # fmt: skip
    part, image = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = table + image * columns.COUNT
    total = tl.zeros([BLOCK], tl.float32)
    if tl.load(row + columns.CONTRAST) != 1:
        stored, brightness = buffer + tl.load(offsets + image), tl.load(row + columns.BRIGHTNESS)
        for start in range(0, VALUES, PARTS * BLOCK):
            at = start + part * BLOCK + tl.arange(0, BLOCK)
            band = at % BANDS
            weight = tl.where(band == 0, _RED, tl.where(band == 1, _GREEN, _BLUE)) if RGB else 1 / BANDS
            values = _unit(_load(stored + at, low, gain, band, at < VALUES) * brightness)
            total += tl.where(at < VALUES, values * weight, 0.0)
    tl.store(sums + image * PARTS + part, tl.sum(total))
    if part == 0:  # starting the extremes here saves a launch
        for each in range(BANDS):
            tl.store(extremes + (image * BANDS + each) * 2, 1.0)
            tl.store(extremes + (image * BANDS + each) * 2 + 1, 0.0)


@triton.jit
def _warp(
    buffer: tl.tensor, offsets: tl.tensor, low: tl.tensor, gain: tl.tensor, table: tl.tensor,
    sums: tl.tensor, extremes: tl.tensor, planes: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BANDS: tl.constexpr, RGB: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of three bands, called r, g and b whatever they are.

    Each tap is jittered as it is read: that arithmetic is cheaper than a pass through memory.
    """
    tile, band, image = tl.program_id(0), 3 * tl.program_id(1), tl.program_id(2).to(tl.int64)
    row, stored = table + image * columns.COUNT, buffer + tl.load(offsets + image)
    # A warp of threads takes 4 x 8 pixels, which stay on few cache lines at any angle. Hiding that x is
    # contiguous keeps it so: the compiler would give each thread four pixels in a row.
    lane, tiles_across = tl.arange(0, TILE_HEIGHT * TILE_WIDTH), tl.cdiv(WIDTH, TILE_WIDTH)
    y = tile // tiles_across * TILE_HEIGHT + lane // 8 % TILE_HEIGHT
    x = tl.max_contiguous(tile % tiles_across * TILE_WIDTH + lane // (8 * TILE_HEIGHT) * 8 + lane % 8, 1)

    cos, sin = tl.load(row + columns.COS), tl.load(row + columns.SIN)
    sign_y, sign_x = (
        1 - 2 * tl.load(row + columns.VERTICAL_FLIP),
        1 - 2 * tl.load(row + columns.HORIZONTAL_FLIP),
    )
    offset_y, offset_x = y - (HEIGHT - 1) / 2, x - (WIDTH - 1) / 2
    source_y = sign_y * (sin * offset_x + cos * offset_y) + (HEIGHT - 1) / 2
    source_x = sign_x * (cos * offset_x - sin * offset_y) + (WIDTH - 1) / 2
    top, left = tl.floor(source_y).to(tl.int32), tl.floor(source_x).to(tl.int32)

    mean = tl.sum(tl.load(sums + image * PARTS + tl.arange(0, PARTS))) / (HEIGHT * WIDTH)
    r, g, b = _tap(stored, low, gain, row, mean, band, top, left, HEIGHT, WIDTH, BANDS, RGB)
    if (sin != 0) | (cos != 1):
        r1, g1, b1 = _tap(stored, low, gain, row, mean, band, top, left + 1, HEIGHT, WIDTH, BANDS, RGB)
        r2, g2, b2 = _tap(stored, low, gain, row, mean, band, top + 1, left, HEIGHT, WIDTH, BANDS, RGB)
        r3, g3, b3 = _tap(stored, low, gain, row, mean, band, top + 1, left + 1, HEIGHT, WIDTH, BANDS, RGB)
        r = _bilinear(r, r1, r2, r3, source_x - left, source_y - top)
        g = _bilinear(g, g1, g2, g3, source_x - left, source_y - top)
        b = _bilinear(b, b1, b2, b3, source_x - left, source_y - top)
    if RGB:
        r, g, b = _saturate(r, g, b, 1 - tl.load(row + columns.GRAYSCALE))

    wanted, stretch = (y < HEIGHT) & (x < WIDTH), tl.load(row + columns.AUTO_CONTRAST) != 0
    for i in tl.static_range(3):
        if band + i < BANDS:
            plane, values = image * BANDS + band + i, (r, g, b)[i]
            tl.store(planes + plane * (HEIGHT * WIDTH) + (y * WIDTH + x), values, wanted)
            if stretch:
                tl.atomic_min(extremes + 2 * plane, tl.min(tl.where(wanted, values, 1.0)), sem="relaxed")
                tl.atomic_max(extremes + 2 * plane + 1, tl.max(tl.where(wanted, values, 0.0)), sem="relaxed")


@triton.jit
def _tap(
    stored: tl.tensor, low: tl.tensor, gain: tl.tensor, row: tl.tensor, mean: tl.tensor,
    band: tl.tensor, y: tl.tensor, x: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BANDS: tl.constexpr, RGB: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Three bands of the jittered image, black outside it. Past the last band, that one is repeated."""
    inside = (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
    pixel = stored + (y * WIDTH + x) * BANDS
    second, third = tl.minimum(band + 1, BANDS - 1), tl.minimum(band + 2, BANDS - 1)
    r = _load(pixel + band, low, gain, band, inside)
    g = _load(pixel + second, low, gain, second, inside)
    b = _load(pixel + third, low, gain, third, inside)
    brightness, contrast = tl.load(row + columns.BRIGHTNESS), tl.load(row + columns.CONTRAST)
    saturation, turns = tl.load(row + columns.SATURATION), tl.load(row + columns.HUE)
    if (brightness != 1) | (contrast != 1) | (saturation != 1) | (turns != 0):
        r = _blend(_unit(r * brightness), mean, contrast)
        g = _blend(_unit(g * brightness), mean, contrast)
        b = _blend(_unit(b * brightness), mean, contrast)
        if RGB:
            r, g, b = _saturate(r, g, b, saturation)
            if turns != 0:
                r, g, b = _turn_hue(r, g, b, turns)
    return tl.where(inside, r, 0.0), tl.where(inside, g, 0.0), tl.where(inside, b, 0.0)


@triton.jit
def _saturate(r: tl.tensor, g: tl.tensor, b: tl.tensor, factor: tl.tensor) -> tuple[tl.tensor, ...]:
    grey = r * _RED + g * _GREEN + b * _BLUE
    return _blend(r, grey, factor), _blend(g, grey, factor), _blend(b, grey, factor)


@triton.jit
def _turn_hue(r: tl.tensor, g: tl.tensor, b: tl.tensor, turns: tl.tensor) -> tuple[tl.tensor, ...]:
    value = tl.maximum(tl.maximum(r, g), b)
    chroma = value - tl.minimum(tl.minimum(r, g), b)
    sixths = tl.where(value == r, g - b, tl.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
    sixths = sixths / tl.maximum(chroma, 1e-12) + 6 * turns
    return (
        value - chroma * _fade(sixths),
        value - chroma * _fade(sixths - 2),
        value - chroma * _fade(sixths - 4),
    )


@triton.jit
def _fade(sixths: tl.tensor) -> tl.tensor:
    """How much of the chroma a primary loses when the hue is this far from it round the wheel."""
    return _unit(tl.abs(sixths - 6 * tl.floor(sixths * (1 / 6) + 0.5)) - 1)


@triton.jit
def _finish(
    planes: tl.tensor, table: tl.tensor, extremes: tl.tensor, out: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BANDS: tl.constexpr,
) -> None:  # fmt: skip
    """One strip of the output, each thread walking down a column of it."""
    at = tl.program_id(0) * STRIP_VALUES + tl.arange(0, STRIP_VALUES)[None, :]
    top, image = tl.program_id(1) * STRIP_HEIGHT, tl.program_id(2).to(tl.int64)
    row, plane, x = table + image * columns.COUNT, image * BANDS + at % BANDS, at // BANDS
    pixels = planes + plane * (HEIGHT * WIDTH)

    # Extremes that no program has moved have a negative span. Auto-contrast commutes with the blur.
    least = tl.load(extremes + 2 * plane)
    span = tl.load(extremes + 2 * plane + 1) - least
    least, gain = tl.where(span > _FLAT_SPAN, least, 0.0), 1 / tl.where(span > _FLAT_SPAN, span, 1.0)

    # CutMix needs no pass of its own: an image leaves its box alone and fills the next image's.
    own = _destination(out, table, image, at, HEIGHT, WIDTH, BANDS)
    other = _destination(out, table, (image + 1) % tl.num_programs(2), at, HEIGHT, WIDTH, BANDS)

    sigma = tl.load(row + columns.BLUR_SIGMA)
    if sigma == 0:
        y = top + tl.arange(0, STRIP_HEIGHT)[:, None]
        strip = tl.load(pixels + (y * WIDTH + x), (y < HEIGHT) & (x < WIDTH), other=0.0)
        _write((strip - least) * gain, own, other, y, x, HEIGHT, WIDTH, BANDS)
    else:
        near = tl.exp(-0.5 / (sigma * sigma))
        # Five lines, already blurred across, slide down in registers: 6 loads a value instead of 25.
        a = _blur_across(pixels, top - 2, x, near, HEIGHT, WIDTH)
        b = _blur_across(pixels, top - 1, x, near, HEIGHT, WIDTH)
        c = _blur_across(pixels, top, x, near, HEIGHT, WIDTH)
        d = _blur_across(pixels, top + 1, x, near, HEIGHT, WIDTH)
        for step in range(STRIP_HEIGHT):
            e = _blur_across(pixels, top + step + 2, x, near, HEIGHT, WIDTH)
            line = _gaussian(a, b, c, d, e, near)
            _write((line - least) * gain, own, other, top + step, x, HEIGHT, WIDTH, BANDS)
            a, b, c, d = b, c, d, e


@triton.jit
def _blur_across(
    pixels: tl.tensor, y: tl.tensor, x: tl.tensor, near: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    line = pixels + _reflect(y, HEIGHT) * WIDTH
    return _gaussian(
        tl.load(line + _reflect(x - 2, WIDTH)),
        tl.load(line + _reflect(x - 1, WIDTH)),
        tl.load(line + _reflect(x, WIDTH)),
        tl.load(line + _reflect(x + 1, WIDTH)),
        tl.load(line + _reflect(x + 2, WIDTH)),
        near,
    )


@triton.jit
def _gaussian(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, near: tl.tensor
) -> tl.tensor:
    """`near` is the weight at distance 1 relative to the centre's."""
    far = near * near * near * near
    return (c + near * (b + d) + far * (a + e)) * (1 / (1 + 2 * (near + far)))


@triton.jit
def _destination(
    out: tl.tensor, table: tl.tensor, image: tl.tensor, at: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BANDS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """For each column of an output image: where it starts, and the lines that the CutMix box covers."""
    row, x = table + image * columns.COUNT, at // BANDS
    covered = (x >= tl.load(row + columns.BOX_LEFT)) & (x < tl.load(row + columns.BOX_RIGHT))
    top, bottom = tl.load(row + columns.BOX_TOP).to(tl.int32), tl.load(row + columns.BOX_BOTTOM).to(tl.int32)
    return (
        out + image * (HEIGHT * WIDTH * BANDS) + at,
        tl.where(covered, top, 0),
        tl.where(covered, bottom, 0),
    )


@triton.jit
def _write(
    values: tl.tensor, own: tl.tuple, other: tl.tuple, y: tl.tensor, x: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BANDS: tl.constexpr,
) -> None:  # fmt: skip
    wanted = tl.where(x < WIDTH, HEIGHT, 0) > y
    first_line, top, bottom = own
    tl.store(first_line + y * (WIDTH * BANDS), _unit(values), wanted & ((y < top) | (y >= bottom)))
    first_line, top, bottom = other
    tl.store(first_line + y * (WIDTH * BANDS), _unit(values), wanted & (y >= top) & (y < bottom))


@triton.jit
def _load(stored: tl.tensor, low: tl.tensor, gain: tl.tensor, band: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = (tl.load(stored, mask, other=0).to(tl.float32) - tl.load(low + band)) * tl.load(gain + band)
    if stored.dtype.element_ty.is_floating():
        values = tl.where(values > 0, values, 0.0)  # NaN fails the comparison
    return _unit(values)


@triton.jit
def _bilinear(
    top_left: tl.tensor, top_right: tl.tensor, bottom_left: tl.tensor, bottom_right: tl.tensor,
    across: tl.tensor, down: tl.tensor,
) -> tl.tensor:  # fmt: skip
    upper = top_left + (top_right - top_left) * across
    lower = bottom_left + (bottom_right - bottom_left) * across
    return upper + (lower - upper) * down


@triton.jit
def _blend(values: tl.tensor, grey: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return _unit(values * factor + grey * (1 - factor))


@triton.jit
def _reflect(index: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """Always inside the image, however far out the index is, so loads need no mask."""
    return tl.minimum(tl.abs(LENGTH - 1 - tl.abs(LENGTH - 1 - tl.abs(index))), LENGTH - 1)


@triton.jit
def _unit(values: tl.tensor) -> tl.tensor:
    return tl.clamp(values, 0.0, 1.0)
