"""Timing that treats every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from rsfast.runtime.console import note

ROUNDS = 5
WARM_UP_CALLS = 4  # enough for compilation and graph capture to be over

Row = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]
    images_per_call: int
    details: Mapping[str, Any] = field(default_factory=dict)  # precision, batch, agreement and the like
    warm_up_calls: int = WARM_UP_CALLS


def seconds_for(call: Callable[[], object], calls: int = 1) -> float:
    """Wall time, with the GPU's queue drained at both ends."""
    _drain_gpu()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    _drain_gpu()
    return time.perf_counter() - started


def compare(subject: str, contenders: Mapping[str, Contender], images: int) -> list[Row]:
    """Time about `images` images for each contender, in rounds taken in turn so that drift hits all alike."""
    note(f"Timing {subject}: {', '.join(contenders)}")
    warm_up = {name: seconds_for(each.call, each.warm_up_calls) for name, each in contenders.items()}
    calls = {name: calls_per_round(images, each.images_per_call) for name, each in contenders.items()}
    rounds = [
        {name: seconds_for(each.call, calls[name]) for name, each in contenders.items()}
        for _ in range(ROUNDS)
    ]
    rows = []
    for name, each in contenders.items():
        seconds = [one_round[name] for one_round in rounds]
        images_per_round = calls[name] * each.images_per_call
        median = statistics.median(seconds)
        rows.append(
            {
                "subject": subject,
                "implementation": name,
                "images_per_second": images_per_round / median,
                "seconds": sum(seconds),
                "images": images_per_round * ROUNDS,
                "spread": (max(seconds) - min(seconds)) / median,
                "warm_up_seconds": warm_up[name],
                **each.details,
            }
        )
    return rows


def calls_per_round(images: int, images_per_call: int) -> int:
    return max(1, round(images / ROUNDS / images_per_call))


def _drain_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
