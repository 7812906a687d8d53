"""The `reproduce` command."""

from typing import Annotated, Any

from typer import Argument, Option

import rsfast
from rsfast.cli.options import given, with_training_options
from rsfast.cli.output import JsonFlag, print_json, print_table
from rsfast.experiments.tables import grid
from rsfast.runtime.console import console


@with_training_options
def reproduce(
    pipeline: Annotated[
        str, Argument(help="Such as slt-table-6, fst-ablation or two-speed; or a TOML file.")
    ],
    seeds: Annotated[int | None, Option(help="How many seeds to run.")] = None,
    row: Annotated[list[str] | None, Option(help="Only the rows whose names contain this.")] = None,
    models: Annotated[
        str | None, Option(metavar="M,..", help="In place of an FST pipeline's models.")
    ] = None,
    images: Annotated[int | None, Option(help="How many images Table 14 times.")] = None,
    plan: Annotated[bool, Option("--plan", help="Show the plan and its cost, and stop.")] = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Run one of the papers' experiments, beside its published figures."""
    result = rsfast.reproduce(
        pipeline, plan=plan, **given(seeds=seeds, rows=row, models=models, images=images), **options
    )
    if console.quiet:  # under torchrun, on all ranks but one
        return
    if as_json:
        print_json(result)
    elif not plan:
        header, *lines = grid(result)
        print(result["title"])
        print_table(header, lines)
        print(*result["notes"], f"Markdown, CSV and LaTeX: {result['path']}", sep="\n")
