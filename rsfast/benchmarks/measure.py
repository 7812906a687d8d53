"""Timing that treats every contender alike."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rsfast.runtime.console import note
from rsfast.runtime.timing import WARM_UP_CALLS, seconds_for, time_in_turns

ROUNDS = 5
_MEASURE_MEMORY = """
import sys, time, rsfast
kibibytes = lambda key: int(open("/proc/self/status").read().split(key)[1].split()[0])
{preparation}
before, started = kibibytes("VmRSS:"), time.perf_counter()
{work}
print(time.perf_counter() - started, kibibytes("VmHWM:") - before)
"""

Row = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]
    images_per_call: int
    details: Mapping[str, Any] = field(default_factory=dict)  # precision, batch, agreement and the like
    warm_up_calls: int = WARM_UP_CALLS


def compare(subject: str, contenders: Mapping[str, Contender], images: int) -> list[Row]:
    """Time about `images` images for each contender, in rounds taken in turn so that drift hits all alike."""
    note(f"Timing {subject}: {', '.join(contenders)}")
    warm_up = {name: seconds_for(each.call, each.warm_up_calls) for name, each in contenders.items()}
    calls = {name: calls_per_round(images, each.images_per_call) for name, each in contenders.items()}
    rounds = time_in_turns([(each.call, calls[name]) for name, each in contenders.items()], ROUNDS)
    rows = []
    for (name, each), seconds in zip(contenders.items(), rounds, strict=True):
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


def memory_row(subject: str, images: int, preparation: str, work: str, *arguments: object) -> Row:
    """`work` is Python that runs in a process of its own. The peak is that above what `preparation` left."""
    program = _MEASURE_MEMORY.format(preparation=preparation, work=work)
    printed = subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)])
    seconds, kibibytes = map(float, printed.split())
    rate = {"images_per_second": images / seconds, "seconds": seconds, "images": images}
    return {"subject": subject, "implementation": "rsfast", **rate, "peak_memory_mb": kibibytes / 1024}
