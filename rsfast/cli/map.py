"""The `map` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rsfast
from rsfast.cli.models import ModelArgument
from rsfast.cli.options import DeviceOption, TtaFlag, given
from rsfast.cli.output import JsonFlag, per_cent, print_json, print_table


def map(
    model: ModelArgument,
    scene: Annotated[Path, Argument(help="A GeoTIFF of any size, or another raster that GDAL reads.")],
    out: Annotated[Path, Option(help="The .tif file to write; its preview goes beside it.")],
    stride: Annotated[
        int | None, Option(help="A cell's side in scene pixels; by default the model's size. Less overlaps.")
    ] = None,
    min_data: Annotated[
        float | None, Option(help="The share of a cell that must have data; by default any will do.")
    ] = None,
    tta: TtaFlag = False,
    geojson: Annotated[Path | None, Option(help="Also write the map as polygons to this file.")] = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn a scene into a georeferenced map of classes and confidence."""
    options = given(stride=stride, min_data=min_data, tta=tta, geojson=geojson, device=device)
    result = rsfast.map(model, scene, out, **options)
    if as_json:
        print_json(result)
        return
    rows = (
        [
            value,
            name,
            f"{area['pixels']:,}",
            "" if area["km2"] is None else f"{area['km2']:,.4f}",
            per_cent(area["share"]),
        ]
        for value, (name, area) in enumerate(result["areas"].items())
    )
    print_table(["value", "class", "pixels", "km2", "share %"], rows)
    print("\nWrote", ", ".join(str(result[key]) for key in ("path", "preview", "geojson") if result[key]))
