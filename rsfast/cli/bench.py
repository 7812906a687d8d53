"""The `bench` command."""

from typing import Annotated

from typer import Argument, Option

import rsfast
from rsfast.benchmarks.columns import tabulate
from rsfast.cli.options import DeviceOption
from rsfast.cli.output import JsonFlag, print_json, print_table


def bench(
    suite: Annotated[
        str, Argument(help="inference, flops, augment, loader, train, distill, map or convert.")
    ],
    models: Annotated[
        str | None, Option(metavar="M,..", help="Models; teacher and heavy are the ensembles.")
    ] = None,
    images: Annotated[int | None, Option(help="About how many to time for each contender.")] = None,
    device: DeviceOption = None,
    full: Annotated[bool, Option("--full", help="Add subjects, and peers that are slow to compile.")] = False,
    data: Annotated[str | None, Option(help="For train and distill: your 8-bit RGB dataset.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time rsfast beside its peers, from random weights and by default on generated data."""
    result = rsfast.bench(suite, models, images, device, full, data)
    if as_json:
        print_json(result)
        return
    print_table(*tabulate(result["rows"]))
    print("\nOn {hardware}, with {threads} threads.".format(**result["environment"]))
    if any(row.get("scaled_up") for row in result["rows"]):
        print("The times for 25,200 images are scaled up from fewer. --images 25200 times them all.")
