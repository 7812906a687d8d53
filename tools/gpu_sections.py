"""What `tools/gpu-check` runs. A section returns its findings, or raises if something is wrong."""

import csv
import math
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import rsfast
from rsfast.benchmarks import training
from rsfast.benchmarks.measure import Contender, compare
from rsfast.benchmarks.subjects import subject
from rsfast.data.generated import write_scenes
from rsfast.data.loaders.native import StreamingLoader
from rsfast.inference.engine import Engine
from rsfast.inference.folding import fold_batch_norms
from rsfast.inference.probes import random_images
from rsfast.recipes.setup import Setup
from rsfast.runs.folder import CURVES, ENVIRONMENT, Run
from rsfast.runtime.device import DTYPES, choose_runtime
from rsfast.runtime.files import read_json
from rsfast.runtime.graphs import CudaGraph
from rsfast.runtime.timing import WARM_UP_CALLS, seconds_for
from rsfast.training.teachers import FrozenTeacher

SIDE = 256
PROFILED_CALLS, TIMED_STEPS = 10, 500
RECIPE = training.SLT_PER_IMAGE
# Two seeds on one device differ by less than these.
MOST_LOSS_RATIO, MOST_OA_GAP = 1.1, 0.06

Result = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    scratch: Path
    source: Path | None
    pretrained: bool

    def scenes(self) -> Path:
        return self.source or write_scenes(self.scratch / "scenes", classes=10, per_class=60, size=SIDE)


class StreamedSetup(Setup):
    @property
    def loader(self) -> StreamingLoader:
        return StreamingLoader(self.data, self.runtime.device)


def tests(paths: str, _: Inputs) -> Result:
    printed = output_of("pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider", *paths.split())
    return {"summary": printed.splitlines()[-1]}


def output_of(*module_and_arguments: str | Path) -> str:
    done = subprocess.run([sys.executable, "-m", *module_and_arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    return done.stdout


def doctor(_: Inputs) -> Result:
    findings = rsfast.doctor("cuda")
    if not findings["ok"]:
        sys.exit(str(findings["paths"]))
    return {"paths": findings["paths"]}


def learning(inputs: Inputs) -> Result:
    """One short run on each device, on images small enough for the CPU."""
    data = rsfast.convert(inputs.scenes(), size=64)
    options = {
        "model": "b0",
        "epochs": 8,
        "batch_size": 32,
        "train_ratio": 0.5,
        "pretrained": inputs.pretrained,
    }
    gpu, cpu = (
        about_run(rsfast.train(data, device=each, out=inputs.scratch / each, **options))
        for each in ("cuda", "cpu")
    )
    if not gpu["losses"][-1] < MOST_LOSS_RATIO * cpu["losses"][-1] or gpu["oa"] < cpu["oa"] - MOST_OA_GAP:
        sys.exit(f"The GPU learns less than the CPU: {gpu}, against {cpu}")
    return {"data": data.name, "gpu": gpu, "cpu": cpu}


def about_run(run: Run) -> Result:
    with (run.path / CURVES).open() as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    environment = read_json(run.path / ENVIRONMENT)
    route = {key: environment[key] for key in ("precision", "compile", "graphs", "batch_parts")}
    return {
        "oa": run.test["oa"],
        "losses": losses,
        "training_seconds": run.metrics["training_seconds"],
        **route,
    }


def main_job(inputs: Inputs) -> Result:
    """`convert` and `distill --student b1`, with no other option."""
    scenes, started = inputs.scenes(), time.monotonic()
    data = rsfast.convert("nwpu45", source=scenes) if inputs.source else rsfast.convert(scenes)
    converted = time.monotonic()
    run = rsfast.distill(data, student="b1", pretrained=inputs.pretrained)
    seconds = {"convert_seconds": converted - started, "distill_seconds": time.monotonic() - converted}
    return {"images": len(data), "pretrained": inputs.pretrained, **seconds, **about_run(run)}


def bench(suite: str, model: str | None, _: Inputs) -> Result:
    return {"rows": rsfast.bench(suite, model, device="cuda")["rows"]}


def inference_profile(name: str, _: Inputs) -> Result:
    """With every candidate's time and error for each block, and each engine's for the whole model."""
    from rsfast.kernels.gpu.engines import fastest_on_gpu

    model, runtime = subject(name, SIDE), choose_runtime("cuda")
    images = random_images(model.card, Engine(model, runtime).batch_size)
    folded = fold_batch_norms(model, images[:2]).requires_grad_(False)
    folded.to(runtime.device, DTYPES[runtime.precision], memory_format=torch.channels_last)
    forward, _, record = fastest_on_gpu(folded, images, math.inf)
    with torch.no_grad():
        return {
            "batch": len(images),
            **profiled(partial(CudaGraph(forward), images.cuda())),
            "choices": record,
        }


def step_profile(taught: bool, inputs: Inputs) -> Result:
    setup = Setup(training.generated_dataset(inputs.scratch, SIDE, RECIPE), choose_runtime("cuda"))
    return {"batch": RECIPE.stage.batch_size, **profiled(steps_of_b1(setup, taught))}


def streaming(inputs: Inputs) -> Result:
    """Steps without teachers: the shorter a step, the harder it is to hide a batch's journey behind it."""
    data, batch = training.generated_dataset(inputs.scratch, SIDE, RECIPE), RECIPE.stage.batch_size
    contenders = {
        f"rsfast, {name}": Contender(steps_of_b1(setup(data, choose_runtime("cuda")), taught=False), batch)
        for name, setup in (("resident", Setup), ("streamed", StreamedSetup))
    }
    return {"rows": compare(f"b1, {SIDE} px", contenders, TIMED_STEPS * batch)}


def steps_of_b1(setup: Setup, taught: bool) -> Callable[[], object]:
    student, teacher, runtime = subject("b1", SIDE, training.CLASSES), None, setup.runtime
    if taught:
        ensemble, sampler = subject("teacher", SIDE, training.CLASSES), setup.stage_sampler(RECIPE.stage)
        teacher = FrozenTeacher(
            ensemble, RECIPE.distillation, sampler, RECIPE.stage.epochs, runtime, None, runtime.precision
        )
    return training.our_steps(setup, RECIPE, student, teacher).__next__


def profiled(call: Callable[[], object]) -> Result:
    """Where the GPU's time goes in one call, the costliest kernel first."""
    seconds_for(call, WARM_UP_CALLS)
    seconds = seconds_for(call, PROFILED_CALLS) / PROFILED_CALLS
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        seconds_for(call, PROFILED_CALLS)
    kernels = [
        {
            "name": event.key,
            "launches": event.count / PROFILED_CALLS,
            "seconds": event.self_device_time_total / PROFILED_CALLS / 1e6,
        }
        for event in profiler.key_averages()
        if event.device_type == DeviceType.CUDA
    ]
    return {"call_seconds": seconds, "kernels": sorted(kernels, key=lambda kernel: -kernel["seconds"])}


PARTS: dict[str, dict[str, Callable[[Inputs], Result]]] = {
    "right": {
        "doctor": doctor,
        "learning": learning,
        "chain": partial(tests, "tests/augment tests/data tests/benchmarks"),
        "step": partial(tests, "tests/runtime tests/training"),
        "resume": partial(tests, "tests/recipes"),
        "frozen": partial(tests, "tests/inference tests/kernels"),
    },
    "fast": {
        "main-job": main_job,
        "bench-augment": partial(bench, "augment", None),
        "bench-inference": partial(bench, "inference", "b1"),
        "bench-distill": partial(bench, "distill", "b1"),
    },
    "profile": {
        "inference": partial(inference_profile, "b1"),
        "training": partial(step_profile, False),
        "distillation": partial(step_profile, True),
        "streaming": streaming,
    },
}
