"""Frozen teachers: a foundation model looks at each tile once, and a probe is fitted to what it saw."""

import time

import numpy as np
import torch
from torch import Tensor

from rsfast.inference.evaluation import frozen_logits
from rsfast.models.bodies import is_foundation
from rsfast.models.classifier import Classifier, combine
from rsfast.models.model_file import names_a_file
from rsfast.models.names import FROZEN
from rsfast.models.network import Network, build_frozen
from rsfast.recipes.ensembles import Member
from rsfast.recipes.setup import Setup
from rsfast.recipes.start import require_two_classes
from rsfast.runtime.console import note
from rsfast.runtime.process import seeded
from rsfast.training.self_training import fit_probe, probe_logits

FOUNDATION, LARGER_FOUNDATION = "dinov2", "dinov2b"


def is_frozen(teacher: str) -> bool:
    return teacher.startswith(FROZEN) or (not names_a_file(teacher) and is_foundation(teacher))


def start_frozen(setup: Setup, name: str) -> Network:
    require_two_classes(setup)
    data = setup.data
    with seeded((0,), torch.device("cpu")):  # so that even random weights find their features again
        return build_frozen(
            name.removeprefix(FROZEN), data.shape[:2], data.bands, len(data.classes), setup.pretrained
        )


def frozen_member(setup: Setup, name: str, network: Network) -> Member:
    started, learnt, validation = time.monotonic(), setup.learnt, setup.split.validation
    note(f"Fitting {name} to {len(learnt.labelled):,} labelled and {len(learnt.unlabelled):,} other tiles.")
    if setup.is_cross_validated:
        logits = {"test": setup.cross_validated(lambda fold: _fitted(fold, network, fold.scored))}
        _fitted(setup, network, validation)
    else:
        both = _fitted(setup, network, np.append(validation, setup.scored))
        logits = {"validation": both[: len(validation)], "test": both[len(validation) :]}
    return Member(name, Classifier(setup.card(), [network]), logits, time.monotonic() - started)


def _fitted(setup: Setup, network: Network, asked: np.ndarray) -> Tensor:
    """Fit the probe in place, and return its logits for the images at `asked`."""
    assert network.probe
    learnt = setup.learnt.indices
    features = setup.features(network)(np.append(learnt, asked))
    fit_probe(network.probe, setup.task, features[: len(learnt)], setup.labels("train"))
    return probe_logits(network.probe, features[len(learnt) :])


def tile_logits(setup: Setup, teacher: Classifier) -> Tensor:
    """A row for each image of `setup.learnt.data`. Only those of the images that are learnt from are set."""
    indices, each_network = setup.learnt.indices, []
    for network in teacher.networks:
        if network.probe:
            each_network.append(probe_logits(network.probe, setup.features(network)(indices)))
        else:
            alone = Classifier(teacher.card, [network])
            each_network.append(frozen_logits(alone, setup.learning_loader, indices, setup.runtime))
    logits = torch.zeros(len(setup.learnt.data), len(setup.data.classes))
    logits[indices] = combine(each_network, teacher.weights, teacher.mix)
    return logits
