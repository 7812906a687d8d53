"""The reference against torchvision, at fixed parameters."""

import math

import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from rsfast.augment.chain import UNITS, Chain
from rsfast.augment.parameters import draw
from rsfast.kernels import chain as reference
from rsfast.kernels import columns
from rsfast.kernels.raw_batch import RawBatch


@pytest.fixture(params=[(16, 16), (13, 22)], ids=str)
def images(request):
    images = torch.rand(3, 3, *request.param, generator=torch.Generator().manual_seed(0))
    # Black, white, grey, and colours whose largest bands tie.
    images[:, :, 0, :6] = torch.tensor(
        [[0, 1, 0.5, 1, 0, 0.7], [0, 1, 0.5, 1, 1, 0.2], [0, 1, 0.5, 0, 1, 0.7]]
    )
    return images


def assert_matches(ours, stock, images, parameters):
    expected = torch.stack([stock(image, each) for image, each in zip(images, parameters, strict=True)])
    torch.testing.assert_close(ours(images, torch.tensor(parameters)), expected, atol=1e-5, rtol=0)


def stock_rotate(image, degrees):
    return tv.rotate(image, degrees, InterpolationMode.BILINEAR)


def test_brightness(images):
    assert_matches(reference.brightness, tv.adjust_brightness, images, [0.8, 1.0, 1.6])


def test_contrast(images):
    assert_matches(
        lambda *given: reference.contrast(*given, rgb=True), tv.adjust_contrast, images, [0.8, 1.0, 1.6]
    )


def test_saturation(images):
    assert_matches(reference.saturation, tv.adjust_saturation, images, [0.0, 0.8, 1.6])


@pytest.mark.parametrize("turns", [[-0.05, 0.0, 0.05], [-0.5, 0.3, 0.5]])
def test_hue(images, turns):
    assert_matches(reference.hue, tv.adjust_hue, images, turns)


@pytest.mark.parametrize("degrees", [[0.0, 17.0, -45.0], [91.0, 180.0, -133.3]])
def test_rotation(images, degrees):
    def ours(images, degrees):
        return reference.rotate(images, degrees.deg2rad().cos(), degrees.deg2rad().sin())

    assert_matches(ours, stock_rotate, images, degrees)


def test_blur(images):
    assert_matches(
        reference.blur, lambda image, sigma: tv.gaussian_blur(image, 5, sigma), images, [0.1, 0.7, 2.0]
    )


@pytest.mark.parametrize("size", [(9, 9), (20, 7)])
def test_resized_crop(images, size):
    assert_matches(
        lambda images, windows: reference.resized_crop(images, size, *windows.float().T),
        lambda image, window: tv.resized_crop(image, *window, size, antialias=False),
        images,
        [(0, 0, 13, 16), (5, 3, 4, 11), (12, 15, 1, 1)],
    )


def test_grayscale(images):
    torch.testing.assert_close(reference.luma(images), tv.rgb_to_grayscale(images))


def test_auto_contrast(images):
    images = 0.2 + images * torch.tensor([0.5, 0.1, 0])[:, None, None]
    torch.testing.assert_close(reference.auto_contrast(images), tv.autocontrast(images))


def test_the_whole_chain_in_the_papers_order(images):
    chain = Chain(**dict.fromkeys(UNITS, 0.6), gate="uniform", per_image=True, crop=0.75)
    images = images.repeat(8, 1, 1, 1)
    raw, size = RawBatch.of(images.permute(0, 2, 3, 1)), chain.output_size(*images.shape[2:])
    table = torch.from_numpy(draw(chain, (0,), 1, len(images), raw.shape)[0])

    def stock(image, row):
        window = [int(each) for each in row[columns.CROP_TOP : columns.CROP_WIDTH + 1]]
        image = tv.resized_crop(image, *window, size, antialias=False)
        image = tv.adjust_contrast(
            tv.adjust_brightness(image, row[columns.BRIGHTNESS]), row[columns.CONTRAST]
        )
        image = tv.adjust_hue(tv.adjust_saturation(image, row[columns.SATURATION]), row[columns.HUE])
        image = tv.hflip(image) if row[columns.HORIZONTAL_FLIP] else image
        image = tv.vflip(image) if row[columns.VERTICAL_FLIP] else image
        image = stock_rotate(image, math.degrees(math.atan2(row[columns.SIN], row[columns.COS])))
        image = tv.rgb_to_grayscale(image, 3) if row[columns.GRAYSCALE] else image
        image = tv.autocontrast(image) if row[columns.AUTO_CONTRAST] else image
        return tv.gaussian_blur(image, 5, row[columns.BLUR_SIGMA]) if row[columns.BLUR_SIGMA] else image

    unmixed = torch.stack([stock(image, row) for image, row in zip(images, table.tolist(), strict=True)])
    expected = unmixed.clone()
    for i, (top, left, bottom, right) in enumerate(table[:, columns.BOX_TOP : columns.BOX_RIGHT + 1].long()):
        expected[i, :, top:bottom, left:right] = unmixed[i - 1, :, top:bottom, left:right]
    ours = reference.augment(raw, table, torch.zeros(3), torch.ones(3), size, rgb=True)
    torch.testing.assert_close(ours.permute(0, 3, 1, 2), expected, atol=2e-5, rtol=0)


def test_without_rgb_all_bands_share_one_gain_and_offset_and_are_never_mixed():
    pixels = 0.3 + 0.3 * torch.rand(4, 6, 7, 3, generator=torch.Generator().manual_seed(0))
    chain = Chain(**dict.fromkeys(UNITS, 0) | {"jitter": 1, "grayscale": 1})
    table = torch.from_numpy(draw(chain, (0,), 1, 4, (6, 7, 3))[0])
    ours = reference.augment(RawBatch.of(pixels), table, torch.zeros(3), torch.ones(3), None, rgb=False)
    for image, row, result in zip(pixels, table, ours, strict=True):
        expected = row[columns.BRIGHTNESS] * (image.mean() + row[columns.CONTRAST] * (image - image.mean()))
        torch.testing.assert_close(result, expected)
