"""The `convert` command, and how a dataset is printed."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rsfast.cli.options import given
from rsfast.cli.output import JsonFlag, print_json, print_table

BandsOption = Annotated[str | None, typer.Option(help="Bands to keep, by name or number: B04,B03,B02.")]
FormatOption = Annotated[str | None, typer.Option(help="ffcv (raw pixels) or dali (compressed shards).")]


def convert(
    dataset: Annotated[
        str,
        typer.Argument(metavar="NAME|PATH", help="A known dataset, or your folder, archive, CSV or .beton."),
    ],
    source: Annotated[Path | None, typer.Option(help="A known dataset's files, if you have them.")] = None,
    name: Annotated[str | None, typer.Option(help="What to call the dataset.")] = None,
    size: Annotated[int | None, typer.Option(help="Resize every image to this many pixels square.")] = None,
    bands: BandsOption = None,
    format: FormatOption = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Go on without unusable images.")] = False,
    unlabelled: Annotated[bool, typer.Option("--unlabelled", help="The images have no classes.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Decode images once, into a dataset that trains fast."""
    from rsfast.api import data as api

    options = given(source=source, name=name, size=size, bands=bands, format=format)
    data = api.convert(dataset, skip_bad=skip_bad, unlabelled=unlabelled, **options)
    print_summary(api.summarise_dataset(data), as_json)


def print_summary(about: dict[str, Any], as_json: bool) -> None:
    """Print what `summarise_dataset` returns."""
    if as_json:
        print_json(about)
    else:
        print(_headline(about))


def print_dataset(about: dict[str, Any]) -> None:
    """Print what `describe_dataset` returns."""
    print(_headline(about))
    print(f"Source: {about['source']}")
    print(f"Duplicates: {about['duplicates']}, of which {about['conflicting_labels']} under another label")
    if about["groups"]:
        print(f"Groups: {about['groups']}")
    if about["pixel_metres"]:
        print(f"Pixel size: {about['pixel_metres']:.4g} m")
    if about["nodata"] is not None:
        print(f"Nodata: {about['nodata']:g}")
    drawn = f"drawn for each run, by default with {about['default_train_ratio']:.0%} for training"
    print(f"Split: {'as it came with the data' if about['split'] else drawn}\n")

    columns = {"images": about["counts"], **about["split"]}
    rows = [[name, *(counts[name] for counts in columns.values())] for name in about["classes"]]
    print_table(["class", *columns], [*rows, ["all", *(sum(counts.values()) for counts in columns.values())]])
    print()
    ranges = [(band, f"{low:g}", f"{high:g}") for band, (low, high) in about["ranges"].items()]
    print_table(["band", "lowest sampled", "highest sampled"], ranges)


def _headline(about: dict[str, Any]) -> str:
    height, width, _ = about["shape"]
    skipped = f" ({about['skipped']:,} skipped)" if about["skipped"] else ""
    classes = f"in {len(about['classes'])} classes" if about["classes"] else "without labels"
    return (
        f"{about['name']}: {about['samples']:,} images{skipped} {classes}, "
        f"{width}x{height} px, {about['dtype']} ({', '.join(about['bands'])})\n"
        f"Stored for {about['format']} in {about['path']}"
    )
