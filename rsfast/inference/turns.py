"""Test-time averaging. Imagery from above has no up and no left, so every flip and turn is as good a view."""

from dataclasses import replace

import torch
from torch import Tensor

from rsfast.inference.frozen import Frozen

VIEWS = 8


def with_turns(frozen: Frozen) -> Frozen:
    """`frozen` with its logits averaged over the eight flips and quarter turns; four, if not square."""

    def forward(images: Tensor) -> Tensor:
        views = [images, images.flip(2), images.flip(3), images.flip(2, 3)]
        if images.shape[2] == images.shape[3]:
            views += [view.transpose(2, 3) for view in views]
        return torch.stack([frozen(view) for view in views]).mean(0)

    return replace(frozen, forward=forward)
