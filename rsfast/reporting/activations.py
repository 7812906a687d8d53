"""Watching what passes through a network's layers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rsfast.models.bodies import logit_layers
from rsfast.models.network import Network


class Call(NamedTuple):
    layer: nn.Module
    inputs: tuple[Any, ...]
    output: Any


@contextmanager
def watching(layers: Iterable[nn.Module]) -> Iterator[list[Call]]:
    """Yield a list that gathers the calls of `layers`, in the order in which they end."""
    calls: list[Call] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *call: calls.append(Call(*call))))
        yield calls


@torch.no_grad()
def features_of(network: Network, images: Tensor) -> Tensor:
    """What the classifier is given: one vector for each image."""
    with watching(logit_layers(network.body, network.architecture.classes)) as calls:
        logits = network(images)
    # A few heads use their layer's weights without calling it, which leaves only the logits to be seen.
    return (calls[-1].inputs[0] if calls else logits).flatten(1)
