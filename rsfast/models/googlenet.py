"""torchvision's GoogLeNet, which timm lacks, for any bands and classes."""

from timm.models import adapt_input_conv
from torch import nn
from torchvision import models


class GoogLeNet(models.GoogLeNet):
    """Takes images in -1..1, as its weights were trained."""

    def __init__(self, bands: int, classes: int, pretrained: bool) -> None:
        super().__init__(aux_logits=False, init_weights=False)
        if pretrained:
            weights = models.GoogLeNet_Weights.IMAGENET1K_V1.get_state_dict(progress=False, check_hash=True)
            self.load_state_dict({name: each for name, each in weights.items() if not name.startswith("aux")})
        stem = self.conv1.conv
        stem.in_channels, stem.weight = bands, nn.Parameter(adapt_input_conv(bands, stem.weight.detach()))
        self.fc: nn.Linear = nn.Linear(self.fc.in_features, classes)

    def get_classifier(self) -> nn.Module:
        return self.fc
