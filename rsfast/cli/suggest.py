"""The `suggest` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rsfast
from rsfast.cli.models import ModelArgument
from rsfast.cli.options import DeviceOption, given
from rsfast.cli.output import JsonFlag, print_json, print_table


def suggest(
    model: ModelArgument,
    paths: Annotated[list[str] | None, Argument(help="Folders, archives, scenes or datasets.")] = None,
    count: Annotated[int | None, Option(help="How many to list; 50 by default.")] = None,
    out: Annotated[Path | None, Option(help="Write a CSV file to fill in, and a picture beside it.")] = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the tiles most worth labelling next or, without paths, the labels most likely to be wrong."""
    result = rsfast.suggest(model, paths, **given(count=count, out=out, device=device))
    if as_json:
        print_json(result)
    elif out:
        print(f"Wrote {len(result['suggestions']):,} suggestions to {result['table']} and {result['sheet']}")
    else:
        columns = {"path": "path"} | ({} if paths else {"given": "label"}) | {"label": "guess"}
        rows = ([*map(each.get, columns), f"{each['score']:.2f}"] for each in result["suggestions"])
        print_table([*columns.values(), "score"], rows)
