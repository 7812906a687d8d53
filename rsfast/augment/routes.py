"""Which kernels make batches on a device: the fastest that agree with the reference."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from rsfast.runtime.agreement import MOST_ERROR, relative_error
from rsfast.runtime.console import note
from rsfast.runtime.device import triton_obstacle
from rsfast.runtime.errors import one_line
from rsfast.runtime.memory import is_out_of_memory

# Each module has the reference's `scale` and `augment`. Numba and Triton are slow to import, so they wait.
ROUTES = {"reference": "chain", "numba": "cpu.chain", "triton": "gpu.chain"}

_failed: set[str] = set()


def kernels_of(route: str) -> ModuleType:
    return import_module(f"rsfast.kernels.{ROUTES[route]}")


def fastest_route(device: torch.device) -> str:
    if device.type == "cpu":
        route = "numba"
    else:
        route = "triton" if device.type == "cuda" and not triton_obstacle() else "reference"
    return "reference" if route in _failed else route


def checked_route(images_by: Callable[[str], Tensor], device: torch.device) -> str:
    """A route that fails this trial is not taken again in this process."""
    route = fastest_route(device)
    if route != "reference" and (failure := _failure(images_by, route)):
        _failed.add(route)
        note(f"Batches are made without the {route} kernels, and so more slowly ({failure}).")
    return fastest_route(device)


def _failure(images_by: Callable[[str], Tensor], route: str) -> str | None:
    expected = images_by("reference")
    try:
        error = relative_error(images_by(route), expected)
    except Exception as failure:  # compilers and drivers raise classes that share no base but this one
        if is_out_of_memory(failure):
            raise
        return one_line(failure)
    return None if error <= MOST_ERROR else "they differ from their reference"
