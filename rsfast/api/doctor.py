"""Which fast paths work on this machine, and whether their kernels agree with their references."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from rsfast.augment.routes import fastest_route
from rsfast.benchmarks import self_checks
from rsfast.data.loaders.ffcv import import_ffcv
from rsfast.kernels.cpu import swap
from rsfast.runtime.agreement import MOST_ERROR
from rsfast.runtime.device import (
    Runtime,
    choose_runtime,
    fused_kernel_obstacle,
    graph_obstacle,
    half_precision,
    triton_obstacle,
)
from rsfast.runtime.errors import RsfastError, require

EXTRAS: dict[str, Callable[[], object]] = {
    "FFCV loader": import_ffcv,
    "DALI loader": partial(require, "nvidia.dali", "dali"),
    "TensorBoard": partial(require, "torch.utils.tensorboard", "tensorboard"),
}


def doctor(device: str | None = None) -> dict[str, Any]:
    """`paths` has a row for each fast path: `active`, the `reason` if not, and any kernels' `error`."""
    runtime = choose_runtime(device)
    paths = {"cpu": _cpu_paths, "cuda": _gpu_paths, "mps": _apple_paths}[runtime.device.type](runtime)
    half = half_precision(runtime.device)
    paths += [
        _path(
            f"augmentation kernels ({fastest_route(runtime.device)})",
            None,
            partial(self_checks.of_chain, runtime),
        ),
        _path(half or "bf16", None if half else "this hardware does not compute in it"),
        *(_path(name, _missing(import_extra)) for name, import_extra in EXTRAS.items()),
    ]
    return {"environment": runtime.describe(), "paths": paths, "ok": not any(each["wrong"] for each in paths)}


def _cpu_paths(runtime: Runtime) -> list[dict[str, Any]]:
    no_openvino = None if find_spec("openvino") else "the openvino package is not installed"
    apple = torch.backends.mps.is_available()
    return [
        _path(
            "GPU", "Apple's needs --device mps" if apple else "PyTorch sees none, or --device chose the CPU"
        ),
        _path("training kernels (numba)", swap.obstacle(), partial(self_checks.of_cpu_training, runtime)),
        _path("frozen models (OpenVINO)", no_openvino, partial(self_checks.of_frozen, runtime)),
    ]


def _gpu_paths(runtime: Runtime) -> list[dict[str, Any]]:
    return [
        _path("GPU", None),
        _path("CUDA graphs", graph_obstacle(), partial(self_checks.of_frozen, runtime)),
        _path("torch.compile", triton_obstacle(), partial(self_checks.of_compiler, runtime)),
        _path(
            "frozen-model kernels (Triton)",
            fused_kernel_obstacle(runtime.device),
            partial(self_checks.of_fused_kernels, runtime),
        ),
    ]


def _apple_paths(runtime: Runtime) -> list[dict[str, Any]]:
    return [_path("GPU", None, partial(self_checks.of_frozen, runtime))]


def _path(name: str, obstacle: str | None, check: Callable[[], float] | None = None) -> dict[str, Any]:
    row = {"name": name, "active": obstacle is None, "reason": obstacle, "error": None, "wrong": False}
    if obstacle or not check:
        return row
    try:
        error = check()
    except Exception as failure:  # to report it is this command's job
        return row | {"active": False, "reason": f"{type(failure).__name__}: {failure}", "wrong": True}
    return row | {"error": error, "wrong": not error <= MOST_ERROR}


def _missing(import_extra: Callable[[], object]) -> str | None:
    try:
        import_extra()
    except RsfastError as error:
        return str(error)
    return None
