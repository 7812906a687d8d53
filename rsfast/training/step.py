"""One training step: gather, augment, teacher, student, loss, backward, AdamW."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rsfast.models.network import Network
from rsfast.runtime.device import Runtime
from rsfast.runtime.graphs import Replayed
from rsfast.training.feed import Draw, Feed
from rsfast.training.objectives import Teaching, distillation_loss, supervised_loss
from rsfast.training.settings import Stage


class Step:
    """Never reads a value back to the host, so that on a GPU the whole of it replays as one graph."""

    def __init__(
        self, network: Network, feed: Feed, stage: Stage, runtime: Runtime, teaching: Teaching | None = None
    ) -> None:
        self.network = network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.feed, self.stage, self.teaching = feed, stage, teaching
        self.runtime = runtime.for_training(network)
        self.optimizer = self._optimizer()
        self._class_weights = self._inverse_frequencies() if stage.balance == "weights" else None
        self._forward: Callable[[Tensor], Tensor] = network
        self._loss = self._objective
        if runtime.compile:
            self._forward = torch.compile(network.forward, dynamic=False)
            self._loss = torch.compile(self._objective, dynamic=False)
        self._call = Replayed(self._update) if runtime.graphs else self._update

    def epoch(self, epoch: int) -> Iterator[Tensor]:
        """Take the steps of an epoch, yielding each one's loss, which the next step may overwrite."""
        self.network.train()
        first, total = epoch * self.feed.steps, self.stage.epochs * self.feed.steps
        schedule = [
            (step / total, learning_rate(self.stage, step, total))
            for step in range(first, first + self.feed.steps)
        ]
        rows = torch.tensor(schedule, device=self.runtime.device)
        for step, drawn in enumerate(self.feed.draws(epoch)):
            yield self._call(rows[step], *drawn)

    def _update(self, schedule: Tensor, *drawn: Tensor) -> Tensor:
        progress, rate = schedule.unbind()
        images, targets = self.feed.batch(Draw(*drawn))
        teacher_logits = self.teaching.teacher(images) if self.teaching else None
        with self.runtime.autocast():
            logits = self._forward(images)
        loss = self._loss(logits.float(), targets, teacher_logits, progress)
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
            return distillation_loss(loss, logits, teacher, self.teaching.settings, progress)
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


def learning_rate(stage: Stage, step: int, total: int) -> float:
    warm_up = round(stage.warm_up * total)
    if step < warm_up:
        return stage.learning_rate * (step + 1) / warm_up
    if stage.decay == "constant":
        return stage.learning_rate
    return stage.learning_rate * (1 + math.cos(math.pi * (step - warm_up) / (total - warm_up))) / 2
