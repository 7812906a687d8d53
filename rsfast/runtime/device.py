"""The device and the speed choices that go with it, decided once and recorded in every result."""

import ctypes
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch

from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import cache_folder
from rsfast.runtime.ranks import Ranks

Precision = Literal["fp32", "bf16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}

_RECORDED_PACKAGES = (
    "rsfast",
    "torch",
    "torchvision",
    "timm",
    "triton",
    "numba",
    "numpy",
    "openvino",
    "onnxruntime",
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: Precision = "fp32"  # of training
    compile: bool = False
    graphs: bool = False
    ranks: Ranks = Ranks()  # noqa: RUF009  # frozen

    def for_stock_layers(self, network: torch.nn.Module) -> "Runtime":
        """On a CPU, bf16 speeds dense layers up by half, but halves the speed of training a depthwise one."""
        grouped = any(isinstance(layer, torch.nn.Conv2d) and layer.groups > 1 for layer in network.modules())
        if self.device.type == "cpu" and has_bf16(self.device) and not grouped:
            return replace(self, precision="bf16")
        return self

    def with_all_ranks(self) -> "Runtime":
        """For work that the processes of `torchrun` share. Their messages are not captured in graphs."""
        ranks = Ranks.join(self.device)
        return replace(self, ranks=ranks, graphs=self.graphs and ranks.count == 1)

    def autocast(self) -> torch.autocast:
        # Cached casts would be captured once and go stale as the weights move.
        enabled = self.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)

    def describe(self) -> dict[str, Any]:
        installed = (name for name in _RECORDED_PACKAGES if any(metadata.distributions(name=name)))
        return {
            "device": self.device.type,
            "hardware": torch.cuda.get_device_name(self.device)
            if self.device.type == "cuda"
            else _cpu_name(),
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "compile": self.compile,
            "graphs": self.graphs,
            "ranks": self.ranks.count,
            "versions": {"python": platform.python_version()} | {n: metadata.version(n) for n in installed},
        }


def choose_runtime(device: str | torch.device | None = None) -> Runtime:
    """The fastest settings for `device`; by default this process's GPU, or the CPU where there is none."""
    name = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    _keep_freed_memory()
    if name == "cpu":
        return Runtime(torch.device("cpu"))  # compiling a training step takes minutes here and gains little
    if not re.fullmatch(r"cuda(:\d+)?", name):
        raise RsfastError(f"Unknown device '{name}'. Use cpu, cuda or cuda:N.")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise RsfastError(
            f"There is no 'cuda:{index}': PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu."
        )
    gpu = torch.device("cuda", index)
    _set_up(gpu)
    precision: Precision = "bf16" if has_bf16(gpu) else "fp32"
    return Runtime(gpu, precision, compile=not triton_obstacle(), graphs=not graph_obstacle())


def graph_obstacle() -> str | None:
    return "RSFAST_EAGER is set" if os.environ.get("RSFAST_EAGER") else None


def triton_obstacle() -> str | None:
    """Why a GPU here runs neither our kernels nor `torch.compile`'s, if it does not."""
    return graph_obstacle() or _triton_failure()


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware itself computes in bf16; emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RsfastError(
            "The GPU ran out of memory. Free it of other work and run the command again. "
            "Or choose smaller models, or for training a lower --batch-size."
        ) from error


def keep_compiled_kernels() -> None:
    """Inductor's and Triton's caches are in the temporary folder by default, which a restart empties."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing Dynamo writes the default into this variable.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "inductor")


@cache
def _triton_failure() -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds a C module, as every first launch does
    except Exception as error:  # no compiler, no headers and no libcuda each raise a class of their own
        failure = f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
        note(f"{failure}. PyTorch's own, slower kernels run instead.")
        return failure
    return None


def _set_up(gpu: torch.device) -> None:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    keep_compiled_kernels()
    torch.cuda.set_device(gpu)
    torch.backends.cudnn.benchmark = True
    dynamo.recompile_limit = 256  # one function is compiled for every model of a job; the default is eight
    functorch.backward_pass_autocast = "off"  # the backward pass runs outside autocast
    warnings.filterwarnings("ignore", ".*capturable=True")  # about the eager steps that precede a capture


def _keep_freed_memory() -> None:
    """By default glibc hands large blocks back at once, and every step faults its tensors in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else platform.machine()
