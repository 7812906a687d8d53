"""Each kernel against its reference on one device, for `rsfast doctor`."""

import copy
from typing import Any

import torch
from torch import Tensor

from rsfast.kernels.gpu.depthwise import Depthwise
from rsfast.kernels.gpu.gate import Gate
from rsfast.kernels.gpu.pointwise import Pointwise
from rsfast.runtime.agreement import relative_error
from rsfast.runtime.device import has_bf16

NARROW, WIDE, SQUEEZED = 24, 40, 6
IMAGES, HEIGHT, WIDTH = 2, 9, 7


@torch.no_grad()
def check_kernels(device: torch.device) -> dict[str, float]:
    """Relative errors against fp32 on the CPU, by kernel and dtype. Raises if a kernel cannot be built."""
    dtypes = {"fp32": torch.float32}
    if device.type == "cuda" and has_bf16(device):  # Triton's interpreter has no bf16 arithmetic
        dtypes["bf16"] = torch.bfloat16
    return {
        f"{kernel}, {name}": error
        for name, dtype in dtypes.items()
        for kernel, error in _errors(device, dtype).items()
    }


def _errors(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def pointwise(inputs: int, outputs: int, activation: str) -> Pointwise:
        return Pointwise(random(outputs, inputs) / inputs**0.5, random(outputs), activation)

    def moved(original: Any) -> Any:
        return copy.deepcopy(original).to(device, dtype)

    expand, project = pointwise(NARROW, WIDE, "silu"), pointwise(WIDE, NARROW, "none")
    depthwise = Depthwise(random(WIDE, 1, 3, 3) / 3, random(WIDE), "silu", stride=2, same=True)
    gate = Gate(pointwise(WIDE, SQUEEZED, "silu"), pointwise(SQUEEZED, WIDE, "sigmoid"))
    narrow, wide = (random(IMAGES, HEIGHT, WIDTH, channels) for channels in (NARROW, WIDE))
    factors, sums = random(IMAGES, 1, 1, WIDE).sigmoid(), random(IMAGES, 3, WIDE)

    filtered, parts = moved(depthwise)(moved(wide), depthwise.tiles()[0], True)
    results = {
        "depthwise": (filtered, depthwise.reference(wide)[0]),
        "depthwise sums": (parts.sum(1, keepdim=True), depthwise.reference(wide)[1]),
        "expanding depthwise": (
            moved(depthwise)(moved(narrow), depthwise.expanding_tiles(expand)[0], False, moved(expand))[0],
            depthwise.reference(narrow, expand)[0],
        ),
        "gate": (moved(gate)(sums.to(device), 3), gate.reference(sums, 3)),
        "pointwise": (
            moved(project)(moved(wide), project.tiles()[0], moved(factors), moved(narrow)),
            project.reference(wide, factors, narrow),
        ),
    }
    return {name: relative_error(found.cpu(), expected) for name, (found, expected) in results.items()}
