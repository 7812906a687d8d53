"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rsfast
from rsfast.cli.options import DeviceOption
from rsfast.cli.output import JsonFlag, print_json


def report(
    runs: Annotated[
        list[Path], Argument(help="Run folders, their model files, or folders that `reproduce` wrote.")
    ],
    out: Annotated[Path | None, Option(help="The .html file; by default in the run's folder.")] = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one HTML page on runs, and its figures for a paper."""
    result = rsfast.report(runs, out=out, device=device)
    if as_json:
        print_json(result)
        return
    print(f"Page: {result['path']}")
    if result["figures"]:
        print(f"Figures, as PDF and PNG: {Path(result['figures'][0]).parent}")
