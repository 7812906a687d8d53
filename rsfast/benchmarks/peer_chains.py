"""The chain put together from other libraries' stock parts, each used as its experts would.

Every unit fires as often as in `Chain`. Transforms that see one image at a time draw their gates for each
image, and torchvision's batched ones once a batch, whatever `Chain.per_image` says. All are for 8-bit RGB.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import InterpolationMode, v2

from rsfast.augment.chain import Chain
from rsfast.kernels.chain import BLUR_RADIUS
from rsfast.runtime.errors import require

BLUR_TAPS = 2 * BLUR_RADIUS + 1

Transform = Callable[[Any], Any]


def pil_chain(chain: Chain) -> Callable[[Image.Image], Tensor]:
    """What the papers ran: torchvision on a PIL image. Gives CHW float32 in 0..1."""
    return partial(_run_pil, chain)


def albumentations_chain(chain: Chain) -> Callable[[NDArray[np.uint8]], Tensor]:
    """From HWC to a CHW view, still uint8: it is cheapest to widen a batch at the last moment."""
    _import_albumentations()
    return partial(_run_albumentations, chain)


def v2_chain(chain: Chain) -> Callable[[Tensor], Tensor]:
    """torchvision v2 on one CHW image or on a batch, keeping its dtype."""
    return partial(_run_v2, chain)


def device_chain(chain: Chain) -> Callable[[Tensor], Tensor]:
    """torchvision v2 on a whole NCHW batch where it lies, from uint8 or float to float32 in 0..1."""
    return lambda images: _run_v2(chain, to_float(images))


def kornia_chain(chain: Chain) -> Callable[[Tensor], Tensor]:
    """Like `device_chain`, with gates and magnitudes for each image."""
    require("kornia", "bench")
    return lambda images: _kornia(chain, images.shape[-2:])(to_float(images))


def stock_cutmix(chain: Chain, classes: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """torchvision's CutMix, one gate and one box a batch: (images, labels) to (images, soft targets)."""
    return partial(_run_cutmix, chain, v2.CutMix(alpha=chain.cutmix_alpha, num_classes=classes))


def to_float(images: Tensor) -> Tensor:
    return v2.functional.to_dtype(images, torch.float32, scale=True)


def _run_pil(chain: Chain, image: Image.Image) -> Tensor:
    return transforms.functional.to_tensor(
        _torchvision(transforms, chain, (image.height, image.width))(image)
    )


def _run_v2(chain: Chain, images: Tensor) -> Tensor:
    return _torchvision(v2, chain, images.shape[-2:])(images)


def _run_albumentations(chain: Chain, image: NDArray[np.uint8]) -> Tensor:
    pixels = _albumentations(chain, image.shape[:2], os.getpid())(image=image)["image"]
    return torch.from_numpy(np.require(pixels, requirements=("C", "W"))).permute(2, 0, 1)


def _run_cutmix(chain: Chain, cutmix: v2.CutMix, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if torch.rand(()) < chain.probability("cutmix"):
        return cutmix(images, labels)
    return images, torch.nn.functional.one_hot(labels, cutmix.num_classes).float()


# The crop's size depends on the images', so each chain is built when it sees its first image.


@cache
def _torchvision(api: ModuleType, chain: Chain, size: tuple[int, int]) -> Transform:
    p = chain.probability
    crop = api.RandomResizedCrop(chain.output_size(*size), chain.crop_area, chain.crop_ratio)
    jitter = api.ColorJitter(chain.brightness, chain.contrast, chain.saturation, chain.hue)
    # A fill of None is black too, without the mask that a fill of 0 costs on tensors.
    rotation = api.RandomRotation(chain.degrees, InterpolationMode.BILINEAR, fill=None)
    units = [
        api.RandomApply([jitter], p("jitter")),
        api.RandomHorizontalFlip(p("horizontal_flip")),
        api.RandomVerticalFlip(p("vertical_flip")),
        api.RandomApply([rotation], p("rotation")),
        api.RandomGrayscale(p("grayscale")),
        api.RandomAutocontrast(p("auto_contrast")),
        api.RandomApply([api.GaussianBlur(BLUR_TAPS, chain.blur_sigma)], p("blur")),
    ]
    return api.Compose([crop, *units] if chain.crop else units)


@cache
def _albumentations(chain: Chain, size: tuple[int, int], process: int) -> Callable[..., dict[str, Any]]:
    """One for each process: a forked copy would repeat its parent's random numbers."""
    api, p = _import_albumentations(), chain.probability
    units = [
        api.RandomResizedCrop(
            chain.output_size(*size), chain.crop_area, chain.crop_ratio, p=bool(chain.crop)
        ),
        api.ColorJitter(chain.brightness, chain.contrast, chain.saturation, chain.hue, p=p("jitter")),
        api.HorizontalFlip(p=p("horizontal_flip")),
        api.VerticalFlip(p=p("vertical_flip")),
        api.Rotate(chain.degrees, p=p("rotation")),
        api.ToGray(p=p("grayscale")),
        api.AutoContrast(method="pil", p=p("auto_contrast")),
        api.GaussianBlur((BLUR_TAPS, BLUR_TAPS), chain.blur_sigma, p=p("blur")),
    ]
    return api.Compose([unit for unit in units if unit.p])


@cache
def _kornia(chain: Chain, size: tuple[int, int]) -> Transform:
    api, p = require("kornia.augmentation", "bench"), chain.probability
    units = [
        api.RandomResizedCrop(chain.output_size(*size), chain.crop_area, chain.crop_ratio),
        api.ColorJitter(chain.brightness, chain.contrast, chain.saturation, chain.hue, p=p("jitter")),
        api.RandomHorizontalFlip(p=p("horizontal_flip")),
        api.RandomVerticalFlip(p=p("vertical_flip")),
        api.RandomRotation(chain.degrees, p=p("rotation")),
        api.RandomGrayscale(p=p("grayscale")),
        api.RandomAutoContrast(p=p("auto_contrast")),
        api.RandomGaussianBlur(BLUR_TAPS, chain.blur_sigma, p=p("blur")),
    ]
    return torch.nn.Sequential(*(units if chain.crop else units[1:]))


def _import_albumentations() -> ModuleType:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for a newer version
    albumentations = require("albumentations", "bench")
    # Its own advice for loaders: the workers are the parallelism, and OpenCV's threads would fight them.
    require("cv2", "bench").setNumThreads(0)
    return albumentations
