"""The `rsfast` program."""

import atexit
import gc
import signal
import sys

import typer

from rsfast.cli import bench, chips, data, doctor, export, info, map, models, report, reproduce, training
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
    atexit.register(gc.freeze)  # spares a last collection of all that PyTorch made
    signal.signal(signal.SIGTERM, _leave)
    try:
        app(prog_name="rsfast")
    except (RsfastError, OSError) as error:
        sys.exit(f"Error: {error}")
    except SystemExit as leaving:
        if leaving.code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            print("Interrupted. The same command finishes the job.", file=sys.stderr)
        raise


def _leave(number: int, _: object) -> None:
    """By an exception, as on Ctrl-C, so that locks are released and scratch files removed."""
    sys.exit(128 + number)
