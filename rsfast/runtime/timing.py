"""The one timing loop."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

WARM_UP_CALLS = 4  # enough for compilation and graph capture to be over

Call = Callable[[], object]


def time_in_turns(calls: Sequence[tuple[Call, int]], rounds: int) -> list[list[float]]:
    """For each call and its repeats, the seconds of every round. They take turns, so drift hits all alike."""
    by_round = [[seconds_for(call, repeats) for call, repeats in calls] for _ in range(rounds)]
    return list(map(list, zip(*by_round, strict=True)))


def typical_seconds(call: Call, rounds: int, repeats: int = 1, warm_up: int = WARM_UP_CALLS) -> float:
    """Of one call, in the median round."""
    seconds_for(call, warm_up)
    return statistics.median(time_in_turns([(call, repeats)], rounds)[0]) / repeats


def seconds_for(call: Call, repeats: int = 1) -> float:
    """Wall time, with the GPU's queue drained at both ends."""
    _drain_gpu()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    _drain_gpu()
    return time.perf_counter() - started


def _drain_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
