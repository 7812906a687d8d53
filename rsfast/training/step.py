"""One training step: gather, augment, network, loss, backward, AdamW."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rsfast.kernels.cpu import swap
from rsfast.models.network import Network
from rsfast.runtime.device import Precision, Runtime, has_bf16
from rsfast.runtime.graphs import CudaGraph, free_unused_graphs
from rsfast.training.compiling import compiled
from rsfast.training.finishing import average_weights, settle_statistics, share_statistics
from rsfast.training.objectives import distillation_loss, supervised_loss
from rsfast.training.planning import InParts, plan_stage
from rsfast.training.sampler import Batch, Sampler
from rsfast.training.settings import Stage
from rsfast.training.teachers import SoftTargets, Teacher

# For fp16. PyTorch's own values would waste the first steps of a short run, and never recover from a spike.
FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_IT = 2.0**12, 200


class Step:
    """Never reads a value back to the host, so that on a GPU the whole of it replays as one graph."""

    def __init__(
        self,
        network: Network,
        sampler: Sampler,
        stage: Stage,
        runtime: Runtime,
        teacher: Teacher | None = None,
    ) -> None:
        self.network = network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.sampler, self.stage, self.teacher = sampler, stage, teacher
        precision = precision_for(network, runtime, stage.chain.output_size(*network.image_size))
        runtime, batch = replace(runtime, precision=precision), runtime.ranks.shard(sampler.blank_batch())
        plan = plan_stage(self.network, batch, stage, sampler.steps, runtime, taught=teacher is not None)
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
        self._updates: dict[tuple[float, SoftTargets | None], Callable[..., Tensor]] = {}

    def epoch(self, epoch: int) -> Iterator[Tensor]:
        """Take the steps of an epoch, yielding each one's loss, which the next step may overwrite."""
        self._module.train()
        first, total = epoch * self.sampler.steps, self.stage.epochs * self.sampler.steps
        schedule = [
            (step / total, self.stage.rate_at(step, total))
            for step in range(first, first + self.sampler.steps)
        ]
        rows = torch.tensor(schedule, device=self.runtime.device)
        numbers = torch.arange(self.sampler.steps, device=self.runtime.device)[:, None]
        with self.teacher.epoch(epoch) if self.teacher else nullcontext() as soft_targets:
            update = self._update_for(self.stage.zoom_at(epoch), soft_targets)
            for step, batch in enumerate(self.sampler.batches(epoch)):
                yield update(numbers[step], rows[step], *batch)
        share_statistics(self.network, self.runtime)
        average_weights(self.network, self.average, self.stage, epoch)
        if epoch + 1 == self.stage.epochs and self.stage.settling_steps:
            batches = islice(self.sampler.batches(epoch + 1), self.stage.settling_steps)
            shards = (self.runtime.ranks.shard(self.sampler.augmented(batch)[0]) for batch in batches)
            parts = (part for shard in shards for part in shard.tensor_split(self.parts))
            settle_statistics(self._module, parts, self.runtime)

    def _for_whole_batches(self, module: nn.Module) -> nn.Module:
        """In parts that fit the memory, and in step with the other ranks."""
        if self.parts > 1:
            module = InParts(module, self.parts)
        if self.runtime.ranks.world_size > 1:
            module = DistributedDataParallel(module, broadcast_buffers=False)
        return module

    def _update_for(self, zoom: float, soft_targets: SoftTargets | None) -> Callable[..., Tensor]:
        if (key := (zoom, soft_targets)) not in self._updates:
            self._updates = {key: partial(self._update, *key)}
            if self.runtime.graphs:
                self._updates[key] = CudaGraph(self._updates[key], "The training step", self._state)
                free_unused_graphs()  # the one before
        return self._updates[key]

    def _state(self) -> list[Tensor]:
        """All that a step changes."""
        moments = [each for of_one in self.optimizer.state.values() for each in of_one.values()]
        loss_scale = [each for each in vars(self.scaler).values() if isinstance(each, Tensor)]
        return [*self.network.parameters(), *self.network.buffers(), *moments, *loss_scale]

    def _update(
        self, zoom: float, soft_targets: SoftTargets | None, number: Tensor, schedule: Tensor, *batch: Tensor
    ) -> Tensor:
        (progress, rate), task, ranks = schedule.unbind(), self.sampler.task, self.runtime.ranks
        images, targets = self.sampler.augmented(Batch(*batch))
        teacher_logits = soft_targets(images, number) if soft_targets else None  # while the memory is free
        if teacher_logits is not None and self.sampler.has_unlabelled:
            targets = targets + (1 - targets.sum(1, keepdim=True)) * task.confidences(teacher_logits)
        with self.runtime.autocast():
            logits = ranks.all_gather(self._forward(ranks.shard(images), zoom).float())
        loss = supervised_loss(task, logits, targets, self.network, self.stage, self._class_weights)
        if self.teacher and teacher_logits is not None:
            loss = loss + distillation_loss(task, logits, teacher_logits, self.teacher.settings, progress)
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
        counts = torch.tensor(self.sampler.class_counts, dtype=torch.float32, device=self.runtime.device)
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
