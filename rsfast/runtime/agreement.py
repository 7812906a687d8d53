"""Whether a faster route computes what the stock module does."""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

MOST_ERROR = 0.02  # of a sound kernel: a few roundings to bf16
# A route may stray from exact fp32 twice as far as the stock module does, plus a few roundings.
STOCK_ERRORS = 2
ROUNDINGS = {torch.float32: 2**-9, torch.float16: 2**-9, torch.bfloat16: 2**-7}  # TF32 has fp16's digits


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The worse of two views: the norm sees a small error everywhere, the maximum a large one at a border."""
    if found.shape != expected.shape:
        raise ValueError(f"the result has shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    difference, tiny = found.float() - expected, torch.finfo(torch.float32).tiny
    overall = difference.norm() / expected.norm().clamp_min(tiny)
    error = float(overall.maximum(difference.abs().max() / expected.abs().max().clamp_min(tiny)))
    return math.inf if math.isnan(error) else error  # NaN would slip through comparisons


@contextmanager
def fp32_precision(wanted: Literal["ieee", "tf32"]) -> Iterator[None]:
    """By default a GPU rounds fp32 convolutions to TF32's ten bits, and a deep network magnifies that."""
    cudnn: Any = torch.backends.cudnn
    levels: list[Any] = [torch.backends, cudnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]
    with ExitStack() as undo:
        for level in levels:  # from the top, since a level that is set stops following the one above it
            if level.fp32_precision != wanted:
                undo.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = wanted
        yield


def exportable() -> AbstractContextManager[None]:
    """`torch.export` reads cuDNN's older TF32 flag, which raises if the newer setting contradicts it."""
    return fp32_precision("tf32")


def exact_result(stock: nn.Module, given: Tensor) -> Tensor:
    with fp32_precision("ieee"):
        return copy.deepcopy(stock).float()(given.float())


def tolerance(stock_error: float, dtype: torch.dtype) -> float:
    return STOCK_ERRORS * stock_error + ROUNDINGS[dtype]


def same_logits(found: Tensor, expected: Tensor) -> bool:
    """Equal but for fp32's rounding, however much a network magnifies that."""
    return relative_error(found, expected) <= MOST_ERROR / 2
