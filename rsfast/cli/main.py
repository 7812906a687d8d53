"""The `rsfast` program."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from rsfast.cli import (
    bench,
    chips,
    data,
    doctor,
    export,
    info,
    map,
    models,
    report,
    reproduce,
    suggest,
    training,
)
from rsfast.runtime.errors import RsfastError

app = typer.Typer(
    help="Turn labelled aerial or satellite images into a small, accurate classifier.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    training.demo,
    data.convert,
    chips.chips,
    info.info,
    training.train,
    training.teach,
    training.distill,
    training.two_speed,
    training.update,
    models.evaluate,
    models.predict,
    suggest.suggest,
    map.map,
    export.export,
    report.report,
    reproduce.reproduce,
    bench.bench,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for ASCII locales
    try:
        with _stoppable():
            app(prog_name="rsfast")
    except (RsfastError, OSError) as error:
        sys.exit(f"Error: {error}")


@contextmanager
def _stoppable() -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does, so that locks are released and scratch files removed."""
    received = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    heeded = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) != signal.SIG_IGN]
    earlier = {each: signal.signal(each, stop) for each in heeded}
    try:
        yield
    except BaseException:  # compiled code may turn the interrupt into any other error
        if not received:
            raise
        print("Interrupted. The same command finishes the job.", file=sys.stderr)
        sys.exit(128 + received[0])
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
