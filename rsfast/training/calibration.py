"""Making a model's confidence match how often it is right."""

import numpy as np
import torch
from torch import Tensor

from rsfast.models.network import Network
from rsfast.models.tasks import Task

GAINS = np.geomspace(1 / 4, 4, 81).tolist()  # by which logits may be multiplied
LEAST_IMAGES = 20


def best_gain(task: Task, logits: Tensor, labels: np.ndarray) -> float:
    """For held-out logits. One mistake is allowed for, or a faultless few would make the model certain."""
    targets, doubt = task.targets(torch.from_numpy(labels)), 1 / (len(labels) + 2)
    return min(GAINS, key=lambda gain: float(task.loss(gain * logits, targets, None, doubt)))


@torch.no_grad()
def calibrate(network: Network, task: Task, logits: Tensor, labels: np.ndarray) -> float:
    """Scale the classifier in place, which changes no label. Returns the factor."""
    gain = best_gain(task, logits, labels) if len(labels) >= LEAST_IMAGES else 1.0
    for parameter in network.head_parameters():
        parameter.mul_(gain)
    return gain
