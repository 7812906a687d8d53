"""The `convert` command, and how a dataset is printed."""

from pathlib import Path
from typing import Annotated

import typer

from rsfast.cli.output import JsonFlag, print_json


def convert(
    dataset: Annotated[
        str,
        typer.Argument(metavar="NAME|PATH", help="A known dataset, or your folder, archive, CSV or .beton."),
    ],
    source: Annotated[Path | None, typer.Option(help="A known dataset's files, if you have them.")] = None,
    name: Annotated[str | None, typer.Option(help="What to call the dataset.")] = None,
    size: Annotated[int | None, typer.Option(help="Resize every image to this many pixels square.")] = None,
    bands: Annotated[str | None, typer.Option(help="Bands to keep, by name or number: B04,B03,B02.")] = None,
    format: Annotated[str | None, typer.Option(help="ffcv (raw pixels) or dali (compressed shards).")] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Go on without unusable images.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Decode labelled images once, into a dataset that trains fast."""
    from rsfast.api import data as api

    chosen = {} if format is None else {"format": format}
    data = api.convert(dataset, source=source, name=name, size=size, bands=bands, skip_bad=skip_bad, **chosen)
    if as_json:
        print_json(
            {
                "name": data.name,
                "path": data.path,
                "samples": len(data),
                "classes": data.classes,
                "shape": data.shape,
                "dtype": data.dtype,
                "skipped": len(data.skipped),
            }
        )
    else:
        print(data)
