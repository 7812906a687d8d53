"""The device and the speed choices that go with it, decided once and recorded in every result."""

import math
import os
import platform
import re
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch

from rsfast.runtime.console import note
from rsfast.runtime.discovery import find_device
from rsfast.runtime.errors import one_line
from rsfast.runtime.files import cache_folder
from rsfast.runtime.memory import free_bytes
from rsfast.runtime.ranks import Ranks

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_WITH_FAST_FP16, FIRST_WITH_FUSED_KERNELS = (7, 0), (8, 0)  # compute capabilities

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


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: Precision = "fp32"  # of training
    compile: bool = False
    graphs: bool = False
    ranks: Ranks = Ranks()  # noqa: RUF009  # frozen
    memory: float = field(default=math.inf, compare=False)  # bytes that were free on the GPU at the start

    @property
    def kind(self) -> Literal["cpu", "gpu"]:
        return kind_of(self.device)

    def for_stock_layers(self, network: torch.nn.Module) -> "Runtime":
        """On a CPU, bf16 speeds dense layers up by half, but halves the speed of training a depthwise one."""
        grouped = any(isinstance(layer, torch.nn.Conv2d) and layer.groups > 1 for layer in network.modules())
        if self.device.type == "cpu" and has_bf16(self.device) and not grouped:
            return replace(self, precision="bf16")
        return self

    def with_all_ranks(self) -> "Runtime":
        """For work that the processes of `torchrun` share. Their messages are not captured in graphs."""
        ranks = Ranks.join(self.device)
        return replace(self, ranks=ranks, graphs=self.graphs and ranks.world_size == 1)

    def autocast(self) -> torch.autocast:
        # Cached casts would be captured once and go stale as the weights move.
        enabled = self.precision != "fp32"
        dtype = DTYPES[self.precision] if enabled else None
        return torch.autocast(self.device.type, dtype, enabled=enabled, cache_enabled=False)

    def describe(self) -> dict[str, Any]:
        installed = (name for name in _RECORDED_PACKAGES if any(metadata.distributions(name=name)))
        return {
            "device": self.device.type,
            "hardware": _hardware_name(self.device),
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "compile": self.compile,
            "graphs": self.graphs,
            "ranks": self.ranks.world_size,
            "versions": {"python": platform.python_version()} | {n: metadata.version(n) for n in installed},
        }


def choose_runtime(device: str | torch.device | None = None) -> Runtime:
    """The fastest settings for `device`; by default this process's GPU, or the CPU where there is none."""
    found = find_device(str(device) if device else None)
    if found.type == "cpu":
        return Runtime(found)  # compiling a training step takes minutes here and gains little
    if found.type == "mps":
        return Runtime(found, memory=free_bytes(found))
    _set_up(found)
    return Runtime(
        found,
        half_precision(found) or "fp32",
        compile=not triton_obstacle(),
        graphs=not graph_obstacle(),
        memory=free_bytes(found),
    )


def kind_of(device: torch.device) -> Literal["cpu", "gpu"]:
    return "cpu" if device.type == "cpu" else "gpu"


def graph_obstacle() -> str | None:
    return "RSFAST_EAGER is set" if os.environ.get("RSFAST_EAGER") else None


def triton_obstacle() -> str | None:
    """Why a GPU here runs neither our kernels nor `torch.compile`'s, if it does not."""
    return graph_obstacle() or _triton_failure()


def fused_kernel_obstacle(gpu: torch.device) -> str | None:
    too_old = torch.cuda.get_device_capability(gpu) < FIRST_WITH_FUSED_KERNELS
    return "they need a card of compute capability 8.0 or later" if too_old else triton_obstacle()


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware itself computes in bf16; emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def half_precision(device: torch.device) -> Precision | None:
    """The 16-bit format that is faster than fp32 on `device`, if one is."""
    if has_bf16(device):
        return "bf16"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= FIRST_WITH_FAST_FP16:
        return "fp16"
    return None


def autotune_convolutions() -> None:
    """From now on cuDNN times its algorithms for each new shape, which only a long job repays."""
    torch.backends.cudnn.benchmark = True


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
        failure = f"Triton cannot start ({one_line(error)}); it needs a C compiler and Python's headers"
        note(f"{failure}. PyTorch's own, slower kernels run instead.")
        return failure
    return None


def _set_up(gpu: torch.device) -> None:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    keep_compiled_kernels()
    torch.cuda.set_device(gpu)
    dynamo.recompile_limit = 256  # one function is compiled for every model of a job; the default is eight
    functorch.backward_pass_autocast = "off"  # the backward pass runs outside autocast
    warnings.filterwarnings("ignore", ".*capturable=True")  # about the eager steps that precede a capture


def _hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return torch.backends.mps.get_name()
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else platform.machine()
