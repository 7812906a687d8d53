"""One training step: gather, augment, network, loss, backward, AdamW."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rsfast.models.network import Network
from rsfast.runtime.device import Precision, Runtime, has_bf16
from rsfast.runtime.graphs import Replayed, free_unused_graphs
from rsfast.training.cpu import swap
from rsfast.training.feed import Draw, Feed
from rsfast.training.finishing import average_weights, settle_statistics, share_statistics
from rsfast.training.objectives import distillation_loss, supervised_loss
from rsfast.training.settings import Distillation, Stage
from rsfast.training.teacher_logits import TeacherLogits

# Less training does not repay a minute or two of compiling. An estimate, not a measurement.
PIXELS_WORTH_COMPILING = 500_000 * 256**2


@dataclass(frozen=True)
class Teaching:
    logits: TeacherLogits
    settings: Distillation


class Step:
    """Never reads a value back to the host, so that on a GPU the whole of it replays as one graph."""

    def __init__(
        self, network: Network, feed: Feed, stage: Stage, runtime: Runtime, teaching: Teaching | None = None
    ) -> None:
        self.network = network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.feed, self.stage, self.teaching = feed, stage, teaching
        pixels = stage.epochs * feed.steps * feed.batch_size * math.prod(network.architecture.size)
        worth_compiling = pixels >= PIXELS_WORTH_COMPILING * runtime.ranks.count
        precision = precision_for(network, runtime, stage.chain.output_size(*network.image_size))
        self.runtime = replace(runtime, precision=precision, compile=runtime.compile and worth_compiling)
        self._module = self._trainable()
        self.optimizer = self._optimizer()
        self.average: dict[str, Tensor] = {}  # of the weights after each of the last epochs
        self._class_weights = self._inverse_frequencies() if stage.balance == "weights" else None
        self._forward: Callable[[Tensor, float], Tensor] = self._module
        self._loss = self._objective
        if self.runtime.compile:
            self._forward = torch.compile(self._module, dynamic=False)
            self._loss = torch.compile(self._objective, dynamic=False)
        self._updates: dict[float, Callable[..., Tensor]] = {}

    def epoch(self, epoch: int) -> Iterator[Tensor]:
        """Take the steps of an epoch, yielding each one's loss, which the next step may overwrite."""
        self._module.train()
        first, total = epoch * self.feed.steps, self.stage.epochs * self.feed.steps
        schedule = [
            (step / total, self.stage.rate_at(step, total)) for step in range(first, first + self.feed.steps)
        ]
        rows = torch.tensor(schedule, device=self.runtime.device)
        update = self._update_at(self.stage.zoom_at(epoch))
        if self.teaching:
            for step, (drawn, teacher) in enumerate(self.teaching.logits.with_draws(epoch)):
                yield update(rows[step], *drawn, teacher)
        else:
            for step, drawn in enumerate(self.feed.draws(epoch)):
                yield update(rows[step], *drawn)
        share_statistics(self.network, self.runtime)
        average_weights(self.network, self.average, self.stage, epoch)
        if epoch + 1 == self.stage.epochs and self.stage.settling_steps:
            draws = islice(self.feed.draws(epoch + 1), self.stage.settling_steps)
            settle_statistics(self._module, (self.feed.batch(drawn)[0] for drawn in draws), self.runtime)

    def _trainable(self) -> nn.Module:
        """The network with the fastest layers that the device has, and in step with the other ranks."""
        runtime = self.runtime
        module = swap.with_cpu_kernels(self.network) if _has_cpu_kernels(runtime) else self.network
        return DistributedDataParallel(module, broadcast_buffers=False) if runtime.ranks.count > 1 else module

    def _update_at(self, zoom: float) -> Callable[..., Tensor]:
        if zoom not in self._updates:
            update = partial(self._update, zoom)
            self._updates = {zoom: Replayed(update) if self.runtime.graphs else update}
            if self.runtime.graphs:
                free_unused_graphs()  # of the size before, or of an earlier model
        return self._updates[zoom]

    def _update(
        self,
        zoom: float,
        schedule: Tensor,
        buffer: Tensor,
        offsets: Tensor,
        labels: Tensor,
        table: Tensor,
        teacher: Tensor | None = None,
    ) -> Tensor:
        progress, rate = schedule.unbind()
        images, targets = self.feed.batch(Draw(buffer, offsets, labels, table))
        with self.runtime.autocast():
            logits = self._forward(self.runtime.ranks.part(images), zoom)
        loss = self._loss(self.runtime.ranks.whole(logits.float()), targets, teacher, progress)
        self.optimizer.zero_grad()
        loss.backward()
        if self.stage.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.stage.clip_norm, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"].copy_(rate * group["multiple"])
        self.optimizer.step()
        return loss.detach()

    def _objective(self, logits: Tensor, targets: Tensor, teacher: Tensor | None, progress: Tensor) -> Tensor:
        loss = supervised_loss(logits, targets, self.network, self.stage, self._class_weights)
        if self.teaching and teacher is not None:
            return distillation_loss(loss, logits, teacher.float(), self.teaching.settings, progress)
        return loss

    def _optimizer(self) -> torch.optim.AdamW:
        head = self.network.head_parameters()
        rest = [each for each in self.network.parameters() if not any(each is other for other in head)]
        # The rates are tensors, because a graph would capture a float once and for all.
        groups = [
            {"params": parameters, "multiple": multiple, "lr": torch.zeros((), device=self.runtime.device)}
            for parameters, multiple in ((rest, 1.0), (head, self.stage.head_rate))
        ]
        return torch.optim.AdamW(
            groups, weight_decay=self.stage.weight_decay, fused=True, capturable=self.runtime.graphs
        )

    def _inverse_frequencies(self) -> Tensor:
        counts = torch.tensor(self.feed.class_counts, dtype=torch.float32, device=self.runtime.device)
        present = counts > 0
        return torch.where(present, counts.sum() / (present.sum() * counts), 1.0)


def precision_for(network: Network, runtime: Runtime, size: tuple[int, int] | None = None) -> Precision:
    """For training on images of `size`, by default whole ones."""
    if runtime.device.type == "cpu" and network.strides_over_one_cell(*size or network.image_size):
        return "fp32"  # in bf16, torch 2.14 gives such a convolution's weights a gradient of garbage
    if _has_cpu_kernels(runtime):
        return "bf16" if has_bf16(runtime.device) else "fp32"
    return runtime.for_stock_layers(network).precision


def _has_cpu_kernels(runtime: Runtime) -> bool:
    return runtime.device.type == "cpu" and not swap.obstacle()
