"""What test_ranks.py has torchrun start. Each rank leaves its findings in the folder that it is given."""

import atexit
import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
from timm.utils import freeze

import rsfast
from rsfast.benchmarks.subjects import subject
from rsfast.inference import evaluation
from rsfast.recipes.recipe import SLT
from rsfast.recipes.setup import Setup
from rsfast.runtime import files
from rsfast.runtime.device import choose_runtime
from rsfast.training import step as step_module
from rsfast.training.step import Step
from rsfast.training.teachers import FrozenTeacher
from tests.small import NET, OTHER_NET, QUICK

LEARNING = QUICK | {"epochs": 3, "batch_size": 17}
PIPELINE = f"""
title = "Two students of two teachers"
seeds = 1
columns = [{{ data = "scenes" }}]
defaults = {{ command = "distill", teachers = "{NET},{OTHER_NET}" }}
rows = [{{ name = "one", model = "{NET}" }}, {{ name = "other", model = "{OTHER_NET}" }}]
"""


def first_gradient(runtime):
    """Of DIST with CutMix and a penalty, in fp32, with BatchNorm frozen."""
    setup = Setup(rsfast.open_dataset("scenes"), runtime)
    stage = replace(SLT.stage, batch_size=16, dense_penalty=0.01, chain=replace(SLT.stage.chain, cutmix=1))
    network = subject(NET, 32, classes=3).networks[0]
    freeze(network)
    network.requires_grad_(True)
    sampler = setup.stage_sampler(stage)
    teacher = FrozenTeacher(subject(OTHER_NET, 32, 3), SLT.distillation, sampler, 1, runtime)
    step = Step(network, sampler, stage, runtime, teacher)
    step.runtime = replace(step.runtime, precision="fp32")
    next(step.epoch(0))
    return torch.cat([each.grad.flatten() for each in network.parameters()])


def watch(module, name, log, what):
    original = getattr(module, name)
    setattr(module, name, lambda *arguments: log.append(what(*arguments)) or original(*arguments))


def interrupted_and_resumed(out):
    epoch = step_module.Step.epoch

    def interrupted(step, number):
        if number == 2:
            raise KeyboardInterrupt
        return epoch(step, number)

    options = LEARNING | {"student": "hscnn", "teachers": NET, "out": out}
    Step.epoch = interrupted
    try:
        rsfast.distill(**options)
    except KeyboardInterrupt:
        Step.epoch = epoch
    return rsfast.distill(**options)


def gloo_threads():
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return [name for name in names if "gloo" in name]


def main(folder):
    gc.disable()  # or it is luck whether garbage still holds the process group at exit
    found, findings = {}, folder / f"{os.environ['RANK']}.pt"
    # Registered before rsfast's own handlers, and so run after them.
    atexit.register(lambda: torch.save(found | {"threads_at_exit": gloo_threads()}, findings))
    found["gradient"] = first_gradient(choose_runtime("cpu").with_all_ranks())
    writes, scored = [], []
    watch(files.tempfile, "TemporaryDirectory", writes, lambda _, prefix, parent: str(parent / prefix))
    run = rsfast.distill(student="hscnn", teachers=NET, **LEARNING)
    resumed = interrupted_and_resumed(folder / "resumed")
    rsfast.two_speed(slow=NET, **QUICK)
    watch(evaluation, "plain_batches", scored, lambda _, indices, *__: indices.tolist())
    rsfast.train(model=OTHER_NET, protocol="paper", seed=1, **QUICK)
    found |= {"run": str(run.path), "resumed": str(resumed.path), "test": run.test, "scored": scored[0]}
    found["shared_writes"] = list(writes)
    try:
        rsfast.train(model=NET, out=run.path, **QUICK)
    except rsfast.RsfastError as error:
        found["error"] = str(error)
    writes.clear()
    found["rows"] = rsfast.reproduce(folder / "pipeline.toml", **QUICK)["rows"]
    found |= {"own_writes": writes, "threads_at_work": gloo_threads()}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
