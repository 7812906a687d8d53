"""HS-CNN, the fast member of the two-speed ensemble: 2.8 M parameters at 17 classes."""

from itertools import pairwise
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

WIDTHS = 64, 128, 256
HIDDEN = 400
DROPOUT = 0.25
GRID = 4, 4  # what is left of 32 px; other sizes are pooled to it, so the parameters stay the same


class HighSpeedCnn(nn.Module):
    def __init__(self, bands: int, classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(_block(*widths) for widths in pairwise((bands, *WIDTHS))))
        self.hidden = nn.Linear(WIDTHS[-1] * GRID[0] * GRID[1], HIDDEN)
        self.head: nn.Module = nn.Linear(HIDDEN, classes)
        # With no normalisation between the layers, PyTorch's smaller default lets the signal fade.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(images)
        if features.shape[-2:] != GRID:
            features = functional.adaptive_avg_pool2d(features, GRID)
        return self.head(self.hidden(features.flatten(1)).relu())

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, classes: Literal[0]) -> None:
        self.head = nn.Identity()


def _block(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, width, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),  # the same as before the pooling, on a quarter of the values
        nn.Dropout(DROPOUT),
    )
