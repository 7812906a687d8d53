"""What is done to a network's weights and statistics between steps, as a stage draws to its end."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rsfast.runtime.device import Runtime
from rsfast.training.settings import Stage


def average_weights(network: nn.Module, average: dict[str, Tensor], stage: Stage, epoch: int) -> None:
    """Add the weights after `epoch` to `average`, if it is among the last. At the end, adopt that."""
    averaged = epoch + 1 - stage.epochs + round(stage.average * stage.epochs)
    if averaged < 1:
        return
    for name, now in network.state_dict().items():
        if now.is_floating_point():
            average[name] = average.get(name, now).lerp(now, 1 / averaged)
    if epoch + 1 == stage.epochs:
        network.load_state_dict(average, strict=False)


@torch.no_grad()
def settle_statistics(network: nn.Module, batches: Iterable[Tensor], runtime: Runtime) -> None:
    """BatchNorm's running statistics are those of the last ten batches or so. Make them the mean of more."""
    momenta = {each: each.momentum for each in network.modules() if isinstance(each, _BatchNorm)}
    for count, images in enumerate(batches if momenta else (), start=1):
        for norm in momenta:
            norm.momentum = 1 / count
        with runtime.autocast():
            network(images)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
    share_statistics(network, runtime)


def share_statistics(network: nn.Module, runtime: Runtime) -> None:
    """Each rank's BatchNorm has seen only its own part of the batches."""
    runtime.ranks.all_reduce_mean(each for name, each in network.named_buffers() if ".running_" in name)
