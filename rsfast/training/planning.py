"""What a stage of training will ask of a GPU, worked out before its first step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rsfast.models.network import Network
from rsfast.runtime.budget import Budget, compiling_seconds
from rsfast.runtime.console import note
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.graphs import free_unused_graphs
from rsfast.runtime.memory import FROZEN_SHARE, free_bytes
from rsfast.training.settings import Stage

# Beside what the forward pass saves, there are the backward pass's own tensors and cuDNN's workspaces.
PEAK_OVER_SAVED = 1.25
WEIGHT_COPIES = 8  # gradients, two moments, their average, half-precision casts, and a check's snapshot
BATCH_COPIES = 4  # stored, warped, augmented and normalised
TRAFFIC_OVER_SAVED = 9  # counted for a step of EfficientNet-B1
LEAST_SECONDS_PER_TENSOR = 20e-6  # each saved one stands for a few launches, however small it is
LEAST_PART = 2  # BatchNorm needs two images


@dataclass(frozen=True)
class Plan:
    parts: int = 1  # of each batch
    compile: bool = False


def plan_stage(
    network: Network, batch: Tensor, stage: Stage, steps: int, runtime: Runtime, taught: bool
) -> Plan:
    """For `steps` steps an epoch on batches like `batch`, with room left for validation and any teacher."""
    if runtime.kind == "cpu":
        return Plan()
    free_unused_graphs()  # of an earlier model
    demand = Demand.of(network, batch, runtime)
    parts = demand.parts(runtime, reserved_bytes=int((1 + taught) * FROZEN_SHARE * runtime.memory))
    if parts > 1:
        note(f"A batch does not fit the GPU's memory, so it goes through the network in {parts} parts.")
    if parts > 1 or not runtime.compile:
        return Plan(parts)
    budget = Budget.for_job(stage.epochs * steps * demand.plain_seconds(runtime.device))
    passes = 2 * len(stage.zooms())
    return Plan(compile=budget.seconds_left >= passes * compiling_seconds(network))


@dataclass(frozen=True)
class Demand:
    """Of one rank's batch."""

    images: int
    saved_bytes_per_image: int
    saved_tensors: int
    other_bytes: int

    @classmethod
    def of(cls, network: Network, batch: Tensor, runtime: Runtime) -> "Demand":
        """From passes over one image and two, whose difference leaves out what is saved of the weights."""
        one, two = (_saved_sizes(network, batch[:count], runtime) for count in (1, 2))
        weights = sum(each.nbytes for each in network.parameters())
        other = WEIGHT_COPIES * weights + BATCH_COPIES * batch.nbytes * runtime.ranks.world_size
        return cls(len(batch), sum(two) - sum(one), len(two), other)

    def parts(self, runtime: Runtime, reserved_bytes: int) -> int:
        """The fewest parts into which the batch must be split, if `reserved_bytes` are to stay free."""
        free = min(runtime.ranks.all_gather_objects(free_bytes(runtime.device)))
        per_image = PEAK_OVER_SAVED * self.saved_bytes_per_image
        fitting = int((free - reserved_bytes - self.other_bytes) / per_image)
        if fitting < LEAST_PART:
            needed = reserved_bytes + self.other_bytes + LEAST_PART * per_image
            raise RsfastError(
                f"This training needs {needed / 2**30:.2g} GiB on the GPU, which has {free / 2**30:.2g}. "
                "Free it of other work, or choose a smaller model, a lower --batch-size or --device cpu."
            )
        return min(math.ceil(self.images / fitting), self.images // LEAST_PART)

    def plain_seconds(self, gpu: torch.device) -> float:
        """For one step with nothing compiled. Calculated, so that a resumed run chooses as it did before."""
        card = torch.cuda.get_device_properties(gpu)
        bytes_per_second = 2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8
        traffic = TRAFFIC_OVER_SAVED * self.images * self.saved_bytes_per_image
        return max(traffic / bytes_per_second, LEAST_SECONDS_PER_TENSOR * self.saved_tensors)


class InParts(nn.Module):
    """Gives a whole batch's logits, but keeps the activations of only one part of it at a time.

    So the loss still sees the whole batch. BatchNorm sees each part alone, as it does on several GPUs.
    """

    def __init__(self, network: nn.Module, parts: int) -> None:
        super().__init__()
        self.network, self.parts = network, parts

    def forward(self, images: Tensor, zoom: float) -> Tensor:
        *earlier, last = images.tensor_split(self.parts)
        logits = [checkpoint(self.network, each, zoom, use_reentrant=False) for each in earlier]
        return torch.cat([*logits, self.network(last, zoom)])  # the backward pass starts with the last


def _saved_sizes(network: Network, images: Tensor, runtime: Runtime) -> list[int]:
    """In bytes. The network is in evaluation mode, where a pass leaves no trace."""
    storages = set()

    def count(tensor: Tensor) -> None:
        storages.add(tensor.untyped_storage())

    with (
        torch.autograd.graph.saved_tensors_hooks(count, lambda _: _),
        torch.enable_grad(),
        runtime.autocast(),
    ):
        network.eval()(images)
    return [each.nbytes() for each in storages]
