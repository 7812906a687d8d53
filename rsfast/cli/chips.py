"""The `chips` command."""

from pathlib import Path
from typing import Annotated

import typer

from rsfast.cli.data import BandsOption, FormatOption, print_summary
from rsfast.cli.options import given
from rsfast.cli.output import JsonFlag


def chips(
    scenes: Annotated[list[Path], typer.Argument(metavar="SCENE..", help="GeoTIFFs, or folders of them.")],
    labels: Annotated[Path, typer.Option(help="Polygons or points: GeoJSON, GeoPackage, CSV and others.")],
    field: Annotated[str, typer.Option(help="The labels' field that holds the class.")],
    size: Annotated[int, typer.Option(help="A chip's side, in pixels of the first scene.")],
    name: Annotated[str | None, typer.Option(help="What to call the dataset.")] = None,
    stride: Annotated[int | None, typer.Option(help="Pixels from chip to chip; by default --size.")] = None,
    layer: Annotated[str | None, typer.Option(help="One layer; by default all that have the field.")] = None,
    bands: BandsOption = None,
    format: FormatOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Cut a dataset from scenes and labelled polygons or points."""
    from rsfast.api import chips as api
    from rsfast.api.data import summarise_dataset

    options = given(name=name, stride=stride, layer=layer, bands=bands, format=format)
    data = api.chips(scenes, labels=labels, field=field, size=size, **options)
    print_summary(summarise_dataset(data), as_json)
