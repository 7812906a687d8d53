"""What the training kernels share: tensors as NHWC arrays, and channels in blocks of one vector."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsfast.kernels.cpu.threads import Floats, kernel, serial
from rsfast.kernels.cpu.vectors import LANES

FLOATS_BETWEEN_PARTS = 1024  # a page, or each core's prefetcher keeps taking the other's sums from it

Activations = NDArray[Any]  # images, .., channels: float32, or bf16's bits as uint16


def nhwc(tensor: Tensor) -> Activations:
    """A view of a channels_last tensor, or a copy of any other."""
    bits = tensor.detach().view(torch.uint16 if tensor.dtype == torch.bfloat16 else tensor.dtype)
    return np.ascontiguousarray(bits.numpy().transpose(0, 2, 3, 1))


def empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


@kernel
def block_start(block: int, channels: int) -> int:
    """Channels go LANES at a time, and the last block steps back to end at the last channel."""
    return min(block, channels - LANES)


@serial
def blocked_zeros(parts: int, sums: int, channels: int) -> Floats:
    """Sums by part and channel, in which the last block has room of its own and counts nothing twice."""
    width = -(-channels // LANES) * LANES
    return np.zeros((parts, sums + FLOATS_BETWEEN_PARTS // width + 1, width), np.float32)


@serial
def add_up(blocked: Floats, result: Floats) -> None:
    """Add every part to `result`, each channel in its own place."""
    (parts, _, width), (sums, channels) = blocked.shape, result.shape
    for part in range(parts):
        for row in range(sums):
            for channel in range(channels - LANES):
                result[row, channel] += blocked[part, row, channel]
            for lane in range(LANES):
                result[row, channels - LANES + lane] += blocked[part, row, width - LANES + lane]
