"""What an experiment has left to do, and about how long that takes."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch

from rsfast.benchmarks.inference import stock_forward
from rsfast.benchmarks.subjects import subject
from rsfast.experiments.jobs import Training
from rsfast.inference.engine import PIXELS_PER_BATCH
from rsfast.inference.probes import random_images
from rsfast.recipes.frozen import is_frozen
from rsfast.runtime.device import Runtime
from rsfast.runtime.timing import typical_seconds

PASSES_PER_STEP = 3  # a backward pass costs about two forward ones
MOST_TIMED_IMAGES = 64


def plan(trainings: Iterable[Training]) -> list[dict[str, Any]]:
    rows = []
    for training in trainings:
        setup, finished = training.setup, training.is_finished()
        stages = setup.stages(training.recipe)
        rows.append(
            {
                "model": training.model,
                "teachers": training.teachers,
                "dataset": setup.data.name,
                "seed": setup.seed,
                "images": len(setup.learnt.indices),
                "epochs": sum(stage.epochs for stage in stages),
                "finished": finished,
                "seconds": 0.0 if finished else _seconds(training),
            }
        )
    return rows


def _seconds(training: Training) -> float:
    setup, recipe = training.setup, training.recipe
    side = recipe.input_side(round((setup.data.shape[0] * setup.data.shape[1]) ** 0.5), setup.pretrained)
    live = [name for name in training.teachers if not is_frozen(name)]
    own, *teachers = (seconds_per_image(name, side, setup.runtime) for name in (training.model, *live))
    images, tests = len(setup.learnt.indices), len(setup.split.test)
    seconds = 0.0
    for stage in setup.stages(recipe):
        seconds += (
            stage.epochs * images * (stage.chain.crop or 1) ** 2 * (PASSES_PER_STEP * own + sum(teachers))
            + tests * own
        )
    if recipe.best_epoch and setup.protocol == "paper":
        seconds += stage.epochs * tests * own
    return seconds


@cache
def seconds_per_image(name: str, side: int, runtime: Runtime) -> float:
    """Of an eager forward pass on this device, which takes a moment to measure where compiling would not."""
    model = subject(name, side)
    count = max(1, min(MOST_TIMED_IMAGES, PIXELS_PER_BATCH[runtime.kind] // 4 // side**2))
    forward = stock_forward(model, runtime.device, runtime.precision, torch.channels_last)
    call = partial(forward, random_images(model.card, count).to(runtime.device))
    return typical_seconds(call, rounds=1, warm_up=1) / count
