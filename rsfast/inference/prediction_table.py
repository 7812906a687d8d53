"""Predictions as a CSV file that is safe to open in a spreadsheet."""

import csv
from collections.abc import Sequence
from pathlib import Path

from rsfast.inference.predictor import Prediction
from rsfast.runtime.files import as_text_cell, atomic


def write_predictions(path: Path, predictions: Sequence[Prediction]) -> None:
    ranks = len(predictions[0].get("top", [None]))
    suffixes = ["", *(f"_{rank}" for rank in range(2, ranks + 1))]
    with (
        atomic(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(
            ["path", *(column + suffix for suffix in suffixes for column in ("label", "confidence"))]
        )
        for each in predictions:
            row = [as_text_cell(each["path"])]
            for guess in each.get("top", [each]):
                row += [as_text_cell(guess["label"]), f"{guess['confidence']:.6f}"]
            writer.writerow(row)
