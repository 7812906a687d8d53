"""How much memory a GPU has left, and what the user is told when it runs out."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rsfast.runtime.errors import RsfastError

FROZEN_SHARE = 1 / 8  # of a GPU's memory: the most that one frozen model's batch takes
FROZEN_BYTES_PER_PIXEL = 512  # EfficientNet-B3 in fp32, with room to spare

# The allocator, the driver, cuBLAS, cuDNN and Metal each raise an error of their own.
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")


def free_bytes(gpu: torch.device) -> int:
    """What this process can still allocate, with what PyTorch has cached and would give back."""
    if gpu.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(gpu)
    allowed = torch.cuda.get_per_process_memory_fraction(gpu) * total
    return int(min(free, allowed - torch.cuda.memory_reserved(gpu)))


def frozen_pixels(memory: float) -> int:
    """The most in a frozen model's batch. A power of two, so that like runs compile for the same shapes."""
    return 2 ** int(math.log2(max(1, FROZEN_SHARE * min(memory, sys.maxsize) / FROZEN_BYTES_PER_PIXEL)))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RsfastError(
            "The GPU ran out of memory. Free it of other work and run the command again. "
            "Or choose smaller models, or for training a lower --batch-size."
        ) from error
