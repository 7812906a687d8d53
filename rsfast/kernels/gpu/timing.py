"""Timing work on a GPU as it will run: replayed, so that the cost of launching kernels decides nothing."""

import statistics
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from rsfast.runtime.graphs import EAGER_CALLS, Replayed

ROUNDS, REPLAYS = 7, 5

Forward = Callable[[Tensor], Tensor]
Timer = Callable[[Forward, Tensor], float]


def replayed_seconds(forward: Forward, given: Tensor) -> float:
    """The median time of a call. What cannot be captured in a graph raises here, and not during a job."""
    replayed = Replayed(forward)
    for _ in range(EAGER_CALLS + REPLAYS):
        replayed(given)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        for _ in range(REPLAYS):
            replayed(given)
        mark.record()
    marks[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks)) / REPLAYS / 1000
