"""A frozen network's features, and a small classifier on top of them."""

from typing import Any, Literal

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

DEPTHS = 1 / 2, 3 / 4, 1  # a transformer is read after these shares of its blocks: the last alone is worse
COMPONENTS = 512  # of the features, which the classifier is given


class Probe(nn.Module):
    """The backbone sees the `colours`. Where there are more bands, their statistics are features too."""

    colours: Tensor

    def __init__(self, backbone: nn.Module, bands: int, classes: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.backbone: Any = backbone.eval()
        self.register_buffer("colours", torch.arange(3).clamp(max=bands - 1))
        with torch.no_grad():
            width = self.features(blank := torch.zeros(1, bands, *size)).shape[1]
        self.spectral_features = sum(each.shape[1] for each in spectrum(blank))  # which come last
        self.projection = nn.Linear(width, COMPONENTS)
        self.head: nn.Module = nn.Linear(COMPONENTS, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        return features if isinstance(self.head, nn.Identity) else self.classify(features)

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([*self._seen(images.index_select(1, self.colours)), *spectrum(images)], 1)

    def classify(self, features: Tensor) -> Tensor:
        return self.head(self.components(features))

    def components(self, features: Tensor) -> Tensor:
        return functional.normalize(self.projection(features))

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, classes: Literal[0]) -> None:
        self.head = nn.Identity()

    def _seen(self, pictures: Tensor) -> list[Tensor]:
        backbone = self.backbone
        if not isinstance(backbone, VisionTransformer):
            return [backbone(pictures)]
        blocks: Any = backbone.forward_intermediates(
            pictures,
            indices=sorted({max(1, round(depth * len(backbone.blocks))) - 1 for depth in DEPTHS}),
            return_prefix_tokens=bool(backbone.num_prefix_tokens),
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        if not backbone.num_prefix_tokens:
            return [patches.mean(1) for patches in blocks]
        return [each for patches, prefix in blocks for each in (prefix[:, 0], patches.mean(1))]


def spectrum(images: Tensor) -> list[Tensor]:
    """Each band's mean and spread, and how far its mean is from the next band's. Nothing for three bands."""
    if images.shape[1] <= 3:
        return []
    means = images.mean((2, 3), keepdim=True)
    spreads, means = (images - means).abs().mean((2, 3)), means.flatten(1)
    return [means, spreads, means - means.roll(1, 1)]
