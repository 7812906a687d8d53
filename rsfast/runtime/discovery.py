"""Finding the device that was asked for, or the best one that works."""

import os
import re
import shutil
import subprocess

import torch

from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError, one_line
from rsfast.runtime.memory import memory_errors_explained

CPU = torch.device("cpu")


def find_device(name: str | None) -> torch.device:
    """Without a name, this process's NVIDIA GPU. If that cannot be used, a note says why."""
    if name is None:
        return _default_device()
    if name == "cpu":
        return CPU
    if name in ("mps", "mps:0"):
        if not torch.backends.mps.is_available():
            raise RsfastError("There is no 'mps': PyTorch sees no Apple GPU. Use --device cpu.")
        return torch.device("mps", 0)
    if not re.fullmatch(r"cuda(:\d+)?", name):
        raise RsfastError(f"Unknown device '{name}'. Use cpu, cuda, cuda:N or mps.")
    gpu = _numbered(name)
    if obstacle := _hidden_gpu() or _failure_on(gpu):
        raise RsfastError(f"{obstacle} Use --device cpu.")
    return gpu


def _default_device() -> torch.device:
    if torch.cuda.is_available():
        gpu = _numbered("cuda")
        if not (obstacle := _failure_on(gpu)):
            return gpu
    elif not (obstacle := _hidden_gpu()):
        return CPU
    note(f"{obstacle} The CPU does the work.")
    return CPU


def _numbered(name: str) -> torch.device:
    gpu = torch.device("cuda", int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0")))
    if gpu.index >= torch.cuda.device_count() and not _hidden_gpu():
        raise RsfastError(
            f"There is no '{gpu}': PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu."
        )
    return gpu


def _hidden_gpu() -> str | None:
    """A sentence on the GPU that NVIDIA's driver lists, if PyTorch sees none and the user did not hide it."""
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or hidden_on_purpose or not shutil.which("nvidia-smi"):
        return None
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    if not (listed := re.match(r"GPU \d+: ([^(\n]*\w)", listing)):
        return None
    if torch.version.cuda:
        return f"PyTorch cannot use the {listed[1]}: it needs a driver for CUDA {torch.version.cuda}."
    return f"PyTorch cannot use the {listed[1]}: it was built without CUDA."


def _failure_on(gpu: torch.device) -> str | None:
    """PyTorch also lists a card for which it was built with no kernels."""
    try:
        with memory_errors_explained():
            torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        return f"PyTorch cannot use '{gpu}' ({one_line(error)})."
    return None
