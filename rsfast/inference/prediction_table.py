"""Predictions as a CSV file that is safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from rsfast.data.sources.tables import is_label_table
from rsfast.inference.predictor import Prediction
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import as_text_cell


def holds_labels(path: Path) -> bool:
    """Whether it is a table that `convert` reads, and not one of earlier predictions."""
    if not is_label_table(path):
        return False
    with path.open("rb") as file:
        return not file.readline().startswith(b"path,label,confidence")


def written_to(path: Path, results: Iterable[Prediction | RsfastError]) -> Iterator[Prediction | RsfastError]:
    """Pass `results` on, writing each at once to NAME.partial.csv, which becomes `path` at the end."""
    partial, rows = path.with_suffix(f".partial{path.suffix}"), 0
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
