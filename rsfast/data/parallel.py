"""Mapping on all cores. Threads do: the codecs, the hash and the copies all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rsfast.runtime.errors import RsfastError

BYTES_PER_TASK = 4 << 20
MOST_ITEMS_PER_TASK = 32


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def try_each[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], result_bytes: int = BYTES_PER_TASK
) -> Iterator[Result | RsfastError]:
    """Yield each item's result or error, in order, with only a few tasks' results in memory."""

    def attempt(item: Item) -> Result | RsfastError:
        try:
            return work(item)
        except RsfastError as error:
            return RsfastError(str(error))  # without the traceback, which would keep the pixels alive

    def task(start: int) -> list[Result | RsfastError]:
        return [attempt(item) for item in items[start : start + per_task]]

    workers = cores()
    per_task = max(1, min(BYTES_PER_TASK // result_bytes, MOST_ITEMS_PER_TASK, len(items) // workers))
    pending: deque[Future[list[Result | RsfastError]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(items), per_task):
            pending.append(pool.submit(task, start))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
