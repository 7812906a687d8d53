"""The one training loop."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

from rsfast.runtime.console import note, progress
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.process import seeded
from rsfast.training.checkpoint import Curve, restore_checkpoint, save_checkpoint
from rsfast.training.step import Step

SHARE_OF_TIME_FOR_CHECKPOINTS = 0.01


def train_stage(
    step: Step, checkpoint: Path, title: str, after_epoch: Callable[[dict[str, float]], None]
) -> Curve:
    """Train to the end of the stage, going on from `checkpoint` if it exists.

    `after_epoch` is given each finished epoch's row of the curve, and may add to it.
    """
    epochs, steps, ranks = step.stage.epochs, step.sampler.steps, step.runtime.ranks
    curve = restore_checkpoint(checkpoint, step)
    if curve:
        note(f"{title}: resuming after epoch {len(curve)} of {epochs}.")
    save_at = -math.inf
    own_stream = [] if ranks.leads else [ranks.rank]  # or every rank would drop out the same units
    with progress(title, epochs * steps, done=len(curve) * steps) as advance:
        for epoch in range(len(curve), epochs):
            started = time.monotonic()
            total_loss = torch.zeros((), device=step.runtime.device)
            with seeded((*step.sampler.key, epoch, *own_stream), step.runtime.device):
                for loss in step.epoch(epoch):
                    total_loss += loss
                    advance(1)
            mean_loss = total_loss.item() / steps
            if not math.isfinite(mean_loss):
                raise RsfastError(
                    f"{title}: the loss became {mean_loss} in epoch {epoch + 1}. "
                    f"Try a lower rate, such as --set learning_rate={step.stage.learning_rate / 10:g}."
                )
            row = {"epoch": epoch + 1, "loss": mean_loss, "seconds": time.monotonic() - started}
            after_epoch(row)
            curve.append(row)
            save_at = ranks.on_rank_zero(_save_if_due, checkpoint, step, curve, save_at)
    return curve


def _save_if_due(checkpoint: Path, step: Step, curve: Curve, save_at: float) -> float:
    """Return when the next checkpoint is due."""
    started = time.monotonic()
    if started < save_at and len(curve) < step.stage.epochs:
        return save_at
    save_checkpoint(checkpoint, step, curve)
    return started + (time.monotonic() - started) / SHARE_OF_TIME_FOR_CHECKPOINTS
