"""Predictions as a CSV file that is safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from rsfast.inference.predictor import Prediction
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import as_text_cell, check_output


def check_table(path: Path) -> None:
    """Only a table of earlier predictions may be replaced, and not once it has a column of the user's."""
    if path.suffix.lower() != ".csv":
        raise RsfastError(f"--out takes the name of a .csv file, not {path}.")
    for each in path, _partial(path):
        check_output(each, rb"\Apath(,label(_\d+)?,confidence(_\d+)?)+\r?\n")


def _partial(path: Path) -> Path:
    return path.with_suffix(f".partial{path.suffix}")


def written_to(path: Path, results: Iterable[Prediction | RsfastError]) -> Iterator[Prediction | RsfastError]:
    """Pass `results` on, writing each at once to NAME.partial.csv, which becomes `path` at the end."""
    partial, rows = _partial(path), 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("w", buffering=1, newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        for each in results:
            if not isinstance(each, RsfastError):
                cells = _cells(each)
                writer.writerows([cells.values()] if rows else [cells.keys(), cells.values()])
                rows += 1
            yield each
    if rows:
        partial.replace(path)
    else:
        partial.unlink()


def _cells(prediction: Prediction) -> dict[str, str]:
    cells = {"path": as_text_cell(prediction["path"])}
    for rank, guess in enumerate(prediction.get("top", [prediction]), start=1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells[f"label{suffix}"] = as_text_cell(guess["label"])
        cells[f"confidence{suffix}"] = f"{guess['confidence']:.6f}"
    return cells
