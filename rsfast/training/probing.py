"""Fitting a network's last layer anew on its frozen features, which takes seconds."""

from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from rsfast.models.bodies import logit_layers
from rsfast.models.network import Network
from rsfast.models.tasks import Task

MOST_IMAGES_PER_CLASS = 300
PENALTY, ITERATIONS = 1e-3, 200  # on the squared weights of standardised features


def even_sample(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Some of `indices` from every class. `labels` are the whole dataset's."""
    shuffled = np.random.default_rng(0).permutation(indices)
    by_class = (
        shuffled[labels[shuffled] == label][:MOST_IMAGES_PER_CLASS] for label in np.unique(labels[indices])
    )
    return np.sort(np.concatenate(list(by_class)))


@torch.no_grad()
def refit_classifier(network: Network, task: Task, batches: Iterable[Tensor], labels: np.ndarray) -> None:
    """In place, with every class counting alike. The last batch may be padded."""
    seen: dict[nn.Module, list[Tensor]] = {
        layer: [] for layer in logit_layers(network.body, network.architecture.classes)
    }

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[layer].append(inputs[0].reshape(*inputs[0].shape[:2], -1).mean(2).cpu())

    with ExitStack() as hooks:
        for layer in seen:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        for batch in batches:
            network.eval()(batch)
    targets = task.targets(torch.from_numpy(labels))
    for layer, features in seen.items():
        weight, bias = _linear_probe(task, torch.cat(features)[: len(labels)], targets)
        for parameter, fitted in zip(layer.parameters(), (weight, bias), strict=False):
            parameter.copy_(fitted.view_as(parameter))


def _linear_probe(task: Task, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    mean, spread = features.mean(0), features.std(0).clamp_min(1e-3 * float(features.std()))
    standard, class_weights = (
        (features - mean) / spread,
        len(targets) / targets.shape[1] / targets.sum(0).clamp_min(1),
    )
    weight = torch.zeros(targets.shape[1], features.shape[1], requires_grad=True)
    bias = torch.zeros(targets.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = (
            task.loss(standard @ weight.T + bias, targets, class_weights, 0.0)
            + PENALTY * weight.square().sum()
        )
        total.backward()
        return total

    optimizer.step(loss)
    return weight / spread, bias - weight @ (mean / spread)
