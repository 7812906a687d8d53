"""The `rsfast` program."""

import sys

import typer

from rsfast.cli import bench, data, info, models, reproduce, training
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
    info.info,
    training.train,
    training.teach,
    training.distill,
    training.two_speed,
    training.update,
    models.evaluate,
    models.predict,
    reproduce.reproduce,
    bench.bench,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="rsfast")
    except (RsfastError, OSError) as error:
        sys.exit(f"Error: {error}")
