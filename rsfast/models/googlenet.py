"""torchvision's GoogLeNet, which timm lacks, for any bands and classes."""

from typing import Literal

from timm.models import adapt_input_conv
from torch import nn
from torchvision import models

WIDTH = 1024  # of the features


class GoogLeNet(models.GoogLeNet):
    """Takes images in -1..1, as its weights were trained."""

    def __init__(self, bands: int, classes: int, pretrained: bool) -> None:
        super().__init__(aux_logits=False, init_weights=False)
        if pretrained:
            weights = models.GoogLeNet_Weights.IMAGENET1K_V1.get_state_dict(progress=False, check_hash=True)
            self.load_state_dict({name: each for name, each in weights.items() if not name.startswith("aux")})
        stem = self.conv1.conv
        stem.in_channels, stem.weight = bands, nn.Parameter(adapt_input_conv(bands, stem.weight.detach()))
        self.fc: nn.Module = nn.Linear(WIDTH, classes)

    def get_classifier(self) -> nn.Module:
        return self.fc

    def reset_classifier(self, classes: Literal[0]) -> None:
        self.fc = nn.Identity()
