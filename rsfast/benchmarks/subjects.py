"""The models that are timed. Their weights are random: speed does not depend on them."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from rsfast.imagery.bands import RGB
from rsfast.imagery.units import Scaling
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Card, Classifier
from rsfast.models.model_file import names_a_file, read_model
from rsfast.models.names import TEACHERS
from rsfast.models.network import build_network
from rsfast.runtime.process import seeded

IMAGENET_CLASSES = 1000  # the SLT paper counts parameters with this head


def subject(name: str, side: int, classes: int = IMAGENET_CLASSES, least_side: int = 0) -> Classifier:
    """A model by name, one of the teachers (`teacher`, `heavy`), or the user's file at its own size."""
    if names_a_file(name):
        return read_model(Path(name))
    card = Card(
        classes=tuple(map(str, range(classes))),
        bands=RGB,
        source_bands=RGB,
        size=(side, side),
        dtype="uint8",
        scaling=Scaling.eight_bit(3),
        dataset="",
        protocol="honest",
        seen=np.zeros(0, np.uint64),
        dataset_hash="",
        tested=np.zeros(0, np.uint64),
    )
    with seeded((0,), torch.device("cpu")):
        networks = [
            build_network(each, card.shape, classes, False, least_side) for each in TEACHERS.get(name, [name])
        ]
        model = Classifier(card, networks, [1 / len(networks)] * len(networks))
        # With untouched statistics the activations fade into denormal numbers, which are slow on a CPU.
        torch.optim.swa_utils.update_bn([random_images(card, 8)], model)
    return model.eval()


def size_of(model: Classifier) -> dict[str, int]:
    """Parameters, and the multiply-adds of convolutions and matrix products for one image."""
    math_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)  # the countable one
    with FlopCounterMode(display=False) as counter, math_attention, torch.no_grad():
        model(random_images(model.card, 1))
    return {
        "parameters": sum(each.numel() for each in model.parameters()),
        "macs": counter.get_total_flops() // 2,
    }
