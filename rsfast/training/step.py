"""One training step: gather, augment, network, loss, backward, AdamW."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rsfast.kernels.cpu import swap
from rsfast.models.network import Network
from rsfast.runtime.device import Precision, Runtime, has_bf16
from rsfast.runtime.graphs import Replayed, free_unused_graphs
from rsfast.training.compiling import compiled
from rsfast.training.feed import Draw, Feed
from rsfast.training.finishing import average_weights, settle_statistics, share_statistics
from rsfast.training.objectives import distillation_loss, supervised_loss
from rsfast.training.planning import InParts, plan_stage
from rsfast.training.settings import Distillation, Stage
from rsfast.training.teacher_logits import TeacherLogits

# For fp16. PyTorch's own values would waste the first steps of a short run, and never recover from a spike.
FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_IT = 2.0**12, 200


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
        precision = precision_for(network, runtime, stage.chain.output_size(*network.image_size))
        runtime, batch = replace(runtime, precision=precision), runtime.ranks.part(feed.blank_batch())
        plan = plan_stage(self.network, batch, stage, feed.steps, runtime, taught=teaching is not None)
        self.parts = plan.parts
        self._module = swap.with_cpu_kernels(self.network) if _has_cpu_kernels(runtime) else self.network
        faster = compiled(self._module, batch, stage.zooms(), runtime) if plan.compile else None
        # Recomputing a part resets the random state, which a graph cannot capture.
        self.runtime = replace(runtime, compile=faster is not None, graphs=runtime.graphs and plan.parts == 1)
        self._forward = self._for_whole_batches(self._module if faster is None else faster)
        self.optimizer = self._optimizer()
        self.scaler = torch.amp.GradScaler(
            runtime.device.type,
            FIRST_LOSS_SCALE,
            growth_interval=STEPS_TO_DOUBLE_IT,
            enabled=precision == "fp16",
        )
        self.average: dict[str, Tensor] = {}  # of the weights after each of the last epochs
        self._class_weights = self._inverse_frequencies() if stage.balance == "weights" else None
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
            batches = (self.runtime.ranks.part(self.feed.batch(drawn)[0]) for drawn in draws)
            parts = (part for batch in batches for part in batch.tensor_split(self.parts))
            settle_statistics(self._module, parts, self.runtime)

    def _for_whole_batches(self, module: nn.Module) -> nn.Module:
        """In parts that fit the memory, and in step with the other ranks."""
        if self.parts > 1:
            module = InParts(module, self.parts)
        if self.runtime.ranks.count > 1:
            module = DistributedDataParallel(module, broadcast_buffers=False)
        return module

    def _update_at(self, zoom: float) -> Callable[..., Tensor]:
        if zoom not in self._updates:
            self._updates = {zoom: partial(self._update, zoom)}
            if self.runtime.graphs:
                self._updates[zoom] = Replayed(self._updates[zoom], "The training step", self._state)
                free_unused_graphs()  # of the size before
        return self._updates[zoom]

    def _state(self) -> list[Tensor]:
        """All that a step changes."""
        moments = [each for of_one in self.optimizer.state.values() for each in of_one.values()]
        loss_scale = [each for each in vars(self.scaler).values() if isinstance(each, Tensor)]
        return [*self.network.parameters(), *self.network.buffers(), *moments, *loss_scale]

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
        loss = self._objective(self.runtime.ranks.whole(logits.float()), targets, teacher, progress)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if self.stage.clip_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.stage.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"].copy_(rate * group["multiple"])
        self.scaler.step(self.optimizer)
        self.scaler.update()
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
