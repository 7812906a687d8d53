"""What each operation means, in plain PyTorch. The kernels are faster forms of this module.

Images are NCHW float32 in 0..1, and each parameter holds one value for each image.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rsfast.kernels import columns
from rsfast.kernels.raw_batch import RawBatch

LUMA = 0.2989, 0.587, 0.114  # torchvision's weights
BLUR_RADIUS = 2
FLAT_SPAN = 1e-4  # auto-contrast leaves a flatter band alone: it would only stretch rounding noise


def scale(raw: RawBatch, low: Tensor, gain: Tensor) -> Tensor:
    """Stored values as NHWC float32 in 0..1."""
    return (raw.gather().float() - low).mul_(gain).nan_to_num_(0).clamp_(0, 1)


def augment(
    raw: RawBatch, table: Tensor, low: Tensor, gain: Tensor, crop_size: tuple[int, int] | None, rgb: bool
) -> Tensor:
    """The whole chain, from stored values to NHWC float32."""
    row = table.unbind(1)
    images = scale(raw, low, gain).permute(0, 3, 1, 2)
    if crop_size:
        images = resized_crop(images, crop_size, *row[columns.CROP_TOP : columns.CROP_WIDTH + 1])
    images = brightness(images, row[columns.BRIGHTNESS])
    images = contrast(images, row[columns.CONTRAST], rgb)
    if rgb:
        images = hue(saturation(images, row[columns.SATURATION]), row[columns.HUE])
    images = _where(row[columns.HORIZONTAL_FLIP], images.flip(3), images)
    images = _where(row[columns.VERTICAL_FLIP], images.flip(2), images)
    images = rotate(images, row[columns.COS], row[columns.SIN])
    if rgb:
        images = _where(row[columns.GRAYSCALE], luma(images), images)
    images = _where(row[columns.AUTO_CONTRAST], auto_contrast(images), images)
    images = _where(row[columns.BLUR_SIGMA], blur(images, row[columns.BLUR_SIGMA]), images)
    images = cutmix(images, *row[columns.BOX_TOP : columns.BOX_RIGHT + 1])
    return images.clamp(0, 1).permute(0, 2, 3, 1).contiguous()


def resized_crop(
    images: Tensor, size: tuple[int, int], top: Tensor, left: Tensor, height: Tensor, width: Tensor
) -> Tensor:
    """Bilinear, without antialiasing, and blind to pixels outside the window."""

    def positions(start: Tensor, length: Tensor, count: int) -> Tensor:
        centres = (_indices(count, images) + 0.5) * (length[:, None] / count) - 0.5
        return start[:, None] + centres.clamp(min=0).minimum(length[:, None] - 1)

    y, x = positions(top, height, size[0]), positions(left, width, size[1])
    return _sample(images, y[:, :, None], x[:, None, :])


def luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * _each(factor)).clamp(0, 1)


def contrast(images: Tensor, factor: Tensor, rgb: bool) -> Tensor:
    """Stretch about the mean luma or, without RGB, about the mean of all bands."""
    return _blend(images, (luma(images) if rgb else images).mean((1, 2, 3), keepdim=True), factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(images, luma(images), factor)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn the HSV hue. Value and chroma stay as they are, so there is no need to go all the way to HSV."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    sixths = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / chroma.clamp(min=1e-12)
    phase = (sixths + 6 * _each(turns) + (5 - 2 * _indices(3, images))[:, None, None]) % 6
    return _where(turns, value - chroma * phase.minimum(4 - phase).clamp(0, 1), images)


def rotate(images: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Anticlockwise about the centre, bilinear, with black corners."""
    height, width = images.shape[2:]
    centre_y, centre_x = (height - 1) / 2, (width - 1) / 2
    y, x = _indices(height, images)[:, None] - centre_y, _indices(width, images) - centre_x
    cos, sin = cos[:, None, None], sin[:, None, None]
    return _sample(images, sin * x + cos * y + centre_y, cos * x - sin * y + centre_x)


def auto_contrast(images: Tensor) -> Tensor:
    least = images.amin((2, 3), keepdim=True)
    span = images.amax((2, 3), keepdim=True) - least
    return torch.where(span > FLAT_SPAN, (images - least) / span, images)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian of 5 x 5 taps, reflected at the edges."""
    distances = _indices(2 * BLUR_RADIUS + 1, images) - BLUR_RADIUS
    taps = (-0.5 * (distances / sigma[:, None]) ** 2).softmax(1).unbind(1)
    for dim in (2, 3):
        length = images.shape[dim]
        reflected = _reflect(torch.arange(-BLUR_RADIUS, length + BLUR_RADIUS, device=images.device), length)
        padded = images.index_select(dim, reflected)
        images = torch.zeros_like(images)
        for start, tap in enumerate(taps):
            images = images + _each(tap) * padded.narrow(dim, start, length)
    return images


def cutmix(images: Tensor, top: Tensor, left: Tensor, bottom: Tensor, right: Tensor) -> Tensor:
    """Fill each image's box from the previous image, and the first one's from the last."""
    y, x = _indices(images.shape[2], images)[:, None], _indices(images.shape[3], images)
    inside = (y >= _each(top)) & (y < _each(bottom)) & (x >= _each(left)) & (x < _each(right))
    return torch.where(inside, images.roll(1, 0), images)


def _sample(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear samples at pixel coordinates, black outside. Unlike grid_sample, exact at whole pixels."""
    height, width = images.shape[2:]
    bordered = F.pad(images.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    image = torch.arange(len(images), device=images.device)[:, None, None]
    top, left = y.floor(), x.floor()

    def tap(row: Tensor, column: Tensor) -> Tensor:
        return bordered[image, row.long().clamp(-1, height) + 1, column.long().clamp(-1, width) + 1]

    upper, lower = (tap(row, left).lerp(tap(row, left + 1), (x - left)[..., None]) for row in (top, top + 1))
    return upper.lerp(lower, (y - top)[..., None]).permute(0, 3, 1, 2)


def _reflect(index: Tensor, length: int) -> Tensor:
    """Mirror about the first and the last pixel, and again where the image is narrower than the blur."""
    last = length - 1
    return (last - (last - index.abs()).abs()).abs().clamp(max=last)


def _blend(images: Tensor, grey: Tensor, factor: Tensor) -> Tensor:
    return (images * _each(factor) + grey * (1 - _each(factor))).clamp(0, 1)


def _where(parameter: Tensor, changed: Tensor, images: Tensor) -> Tensor:
    return torch.where(_each(parameter) != 0, changed, images)


def _each(parameter: Tensor) -> Tensor:
    return parameter[:, None, None, None]


def _indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)
