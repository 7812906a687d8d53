"""The commands that use a trained model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rsfast
from rsfast.cli.options import DeviceOption, LoaderOption, PrecisionOption, TtaFlag, given
from rsfast.cli.output import JsonFlag, per_cent, print_json, print_scores, print_table

if TYPE_CHECKING:
    from rsfast.inference.predictor import Prediction

ModelArgument = Annotated[Path, Argument(help="A model file, or the run folder that holds it.")]
OwnDataOption = Annotated[str | None, Option(help="A converted dataset; by default the model's own.")]


def evaluate(
    model: ModelArgument,
    data: OwnDataOption = None,
    tta: TtaFlag = False,
    loader: LoaderOption = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on images that it has not seen."""
    result = rsfast.evaluate(model, data, tta=tta, **given(loader=loader, device=device))
    if as_json:
        print_json(result)
        return
    rows = (
        [name, *(per_cent(scores[key]) for key in ("precision", "recall", "f1")), scores["samples"]]
        for name, scores in result["per_class"].items()
    )
    print_table(["class", "precision %", "recall %", "F1 %", "test images"], rows)
    print()
    print_scores({"model": result}, result["protocol"])


def predict(
    model: ModelArgument,
    paths: Annotated[list[Path], Argument(help="Images, folders or archives.")],
    out: Annotated[Path | None, Option(help="Write the predictions to this CSV file.")] = None,
    top: Annotated[int | None, Option(help="How many of the likeliest classes to give.")] = None,
    tta: TtaFlag = False,
    precision: PrecisionOption = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Label images."""
    try:
        predictions = rsfast.predict(
            model, paths, tta=tta, **given(out=out, top=top, precision=precision, device=device)
        )
    except rsfast.UnreadableImagesError as error:
        _print_predictions(error.predictions, out, as_json)
        raise
    _print_predictions(predictions, out, as_json)


def _print_predictions(predictions: list["Prediction"], out: Path | None, as_json: bool) -> None:
    if as_json:
        print_json({"predictions": predictions})
    elif predictions and out:
        print(f"Wrote {len(predictions):,} predictions to {out}")
    else:
        # Plain lines: laying out a table of many thousands of rows would take longer than predicting them.
        for each in predictions:
            guesses = (
                f"{guess['label']} {per_cent(guess['confidence'])}%" for guess in each.get("top", [each])
            )
            print(each["path"], *guesses, sep="\t")
