"""Notes and progress. Both go to stderr, which leaves stdout to results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LOG_LINES = 20

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def note(message: str) -> None:
    console.print(message)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. A terminal gets a bar; a log file gets a line now and then."""
    if not console.is_terminal:
        yield _log_lines(title, total, done)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda count: bar.advance(task, count)


def _log_lines(title: str, total: int, done_before: int) -> Callable[[int], None]:
    started = last_line = time.monotonic()
    done = done_before

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        now = time.monotonic()
        if count and now - last_line >= SECONDS_BETWEEN_LOG_LINES:
            left = (now - started) * (total - done) / (done - done_before)
            note(f"{title}: {done}/{total}, {timedelta(seconds=round(left))} left")
            last_line = now

    return advance
