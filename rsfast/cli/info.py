"""The `info` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import rsfast
from rsfast.cli.data import print_dataset
from rsfast.cli.output import JsonFlag, per_cent, print_json, print_table


def info(
    subject: Annotated[str | None, Argument(metavar="[DATASET|MODEL]")] = None,
    sheet: Annotated[Path | None, Option(help="Save plain and augmented samples as this picture.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Describe a dataset or a model, or list what is there."""
    about = rsfast.info(subject, sheet=sheet)
    printers = {"dataset": print_dataset, "model": _print_model, "home": _print_home}
    (print_json if as_json else printers[about["kind"]])(about)


def _print_model(about: dict[str, Any]) -> None:
    height, width, _ = about["shape"]
    print(f"Takes {width}x{height} px, {about['dtype']} ({', '.join(about['bands'])})")
    print(f"Gives {len(about['classes'])} classes: {', '.join(about['classes'])}")
    print(f"Has seen {about['seen']:,} images ({about['dataset']}, {about['protocol']} protocol)")
    if about["version"]:
        print(f"Is version {about['version']} of a two-speed model")
    print(f"Has {about['parameters']:,} parameters\n")
    print_table(
        ["network", "weight"],
        zip(about["networks"], (f"{each:.3g}" for each in about["weights"]), strict=True),
    )


def _print_home(about: dict[str, Any]) -> None:
    print(f"Datasets in {about['path']}: {', '.join(about['datasets']) or 'none; run `rsfast convert`'}")
    if about["runs"]:
        print_table(
            ["finished run", "OA %"], ([path, per_cent(test["oa"])] for path, test in about["runs"].items())
        )
