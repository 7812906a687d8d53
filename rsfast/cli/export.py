"""The `export` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import rsfast
from rsfast.cli.models import ModelArgument, OwnDataOption
from rsfast.cli.options import given
from rsfast.cli.output import JsonFlag, per_cent, print_json, print_table

if TYPE_CHECKING:
    from rsfast.inference.exporting.int8 import Comparison


def export(
    model: ModelArgument,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    int8: Annotated[bool, Option("--int8", help="Quantise, calibrating on the training images.")] = False,
    data: OwnDataOption = None,
    max_loss: Annotated[
        float | None, Option(help="The overall accuracy that --int8 may cost, as a fraction.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model as one checked ONNX file."""
    result = rsfast.export(model, out, int8=int8, **given(data=data, max_loss=max_loss))
    if as_json:
        print_json(result)
        return
    if int8:
        _print_comparison(result["comparison"])
    pixels, check = result["input"], result["check"]
    print(
        f"In fp32 it matches the model on {check['real_images']} real and {check['made_up_images']} made-up "
        f"images, with a relative error of {check['difference']:.0e}.\n"
        f"Input '{pixels['name']}': {pixels['dtype']}, batch x {' x '.join(map(str, pixels['shape']))} "
        f"({', '.join(pixels['bands'])})\n"
        f"Wrote {result['path']} ({result['bytes'] / 1e6:.1f} MB)"
    )


def _print_comparison(comparison: "Comparison") -> None:
    rows = (
        [
            name,
            f"{each['bytes'] / 1e6:.1f}",
            f"{each['images_per_second']:,.0f}",
            per_cent(each["test"]["oa"]),
            each["test"]["samples"],
        ]
        for name, each in (("fp32", comparison["fp32"]), ("int8", comparison["int8"]))
    )
    print_table(["", "MB", "images/s", "OA %", "unseen images"], rows)
    print(
        f"\nint8 loses {per_cent(comparison['oa_lost'])} +/- {per_cent(comparison['oa_lost_margin'])} points "
        f"of OA, and keeps {per_cent(comparison['agreement'])}% of the labels."
    )
