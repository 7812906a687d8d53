"""Made-up images, on which two forms of a model can be compared."""

import torch
from torch import Tensor
from torch.nn import functional

from rsfast.models.classifier import Card


def random_images(card: Card, count: int, size: tuple[int, int] | None = None) -> Tensor:
    """Smooth colour under some grain, channels_last. On pure noise deep networks magnify rounding wildly."""
    generator = torch.Generator().manual_seed(count)
    coarse = torch.rand(count, len(card.bands), 8, 8, generator=generator)
    smooth = functional.interpolate(coarse, size or card.size, mode="bilinear")
    images = smooth.lerp(torch.rand(smooth.shape, generator=generator), 0.2)
    return images.contiguous(memory_format=torch.channels_last)
