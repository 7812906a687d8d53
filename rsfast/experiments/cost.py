"""What an experiment has left to do, and about how long that takes."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch

from rsfast.benchmarks.inference import stock_forward
from rsfast.benchmarks.measure import seconds_for
from rsfast.benchmarks.subjects import subject
from rsfast.experiments.jobs import Training
from rsfast.inference.frozen import PIXELS_PER_BATCH
from rsfast.inference.probes import random_images
from rsfast.runtime.device import Runtime

PASSES_PER_STEP = 3  # a backward pass costs about two forward ones
MOST_TIMED_IMAGES = 64


def plan(trainings: Iterable[Training]) -> list[dict[str, Any]]:
    rows = []
    for training in trainings:
        study, finished = training.study, training.is_finished()
        stages = study.stages(training.recipe)
        rows.append(
            {
                "model": training.model,
                "teachers": training.teachers,
                "dataset": study.data.name,
                "seed": study.seed,
                "images": len(study.split.train),
                "epochs": sum(stage.epochs for stage in stages),
                "finished": finished,
                "seconds": 0.0 if finished else _seconds(training),
            }
        )
    return rows


def _seconds(training: Training) -> float:
    study, recipe = training.study, training.recipe
    side = recipe.input_side(round((study.data.shape[0] * study.data.shape[1]) ** 0.5), study.pretrained)
    own, *teachers = (
        seconds_per_image(name, side, study.runtime) for name in (training.model, *training.teachers)
    )
    images, tests = len(study.split.train), len(study.split.test)
    seconds = 0.0
    for stage in study.stages(recipe):
        seconds += (
            stage.epochs * images * (stage.chain.crop or 1) ** 2 * (PASSES_PER_STEP * own + sum(teachers))
            + tests * own
        )
    if recipe.best_epoch and study.protocol == "paper":
        seconds += stage.epochs * tests * own
    return seconds


@cache
def seconds_per_image(name: str, side: int, runtime: Runtime) -> float:
    """Of an eager forward pass on this device, which takes a moment to measure where compiling would not."""
    model = subject(name, side)
    count = max(1, min(MOST_TIMED_IMAGES, PIXELS_PER_BATCH[runtime.kind] // 4 // side**2))
    forward = stock_forward(model, runtime.device, runtime.precision, torch.channels_last)
    call = partial(forward, random_images(model.card, count).to(runtime.device))
    return min(seconds_for(call) for _ in range(2)) / count
