"""A CSV of paths and labels, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path, PureWindowsPath

from rsfast.data.sources.files import ImageFile, composed, read_text, system_spelling
from rsfast.data.sources.listing import PART_BY_SPELLING, Listing, Sample
from rsfast.runtime.errors import RsfastError

TABLE_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 100
HEADINGS = {  # in order of preference, without case, spaces or punctuation
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split", "subset", "set"),
    "group": ("group", "groupid"),
}


def list_table(table: Path) -> Listing:
    rows = list(_rows(table))
    has_split = any(row.get("split") for _, row in rows)
    samples: dict[Path, Sample] = {}
    problems = []
    for line, row in rows:
        part = PART_BY_SPELLING.get(row.get("split", "").lower(), "")
        if not row["path"] or not row["label"]:
            problems.append(f"line {line} has no {'label' if row['path'] else 'path'}")
        elif has_split and not part:
            problems.append(f"line {line} has the split '{row['split']}', not train, val or test")
        else:
            path = _locate(system_spelling(row["path"]), table.parent)
            name = (path.relative_to(table.parent) if path.is_relative_to(table.parent) else path).as_posix()
            label, group = composed(row["label"]), composed(row.get("group", ""))
            sample = Sample(composed(name), ImageFile.at(path).decode, label, part, group)
            first = samples.setdefault(path, sample)
            if (first.label, first.part, first.group) != (label, part, group):
                problems.append(f"line {line} lists {name} again, with another label, split or group")
    if problems:
        raise RsfastError("\n  ".join([f"Mend or remove these rows of {table}:", *problems]))
    if not samples:
        raise RsfastError(f"{table} has a header and no rows. Add a row for each image.")
    return Listing(sorted(samples.values(), key=lambda sample: sample.path))


def is_label_table(path: Path) -> bool:
    """Whether `list_table` would find a header in it."""
    with suppress(OSError, RsfastError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(_find_header(path, list(islice(file, MOST_TITLE_LINES))))
    return False


def _rows(table: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = read_text(table).splitlines(keepends=True)
    start, delimiter = _find_header(table, lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header, *rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise RsfastError(f"{table}, line {start + reader.line_num}: {error}. Check its quotes.") from error

    headings, columns = header[1], _columns(header[1])
    for line, cells in rows:
        if any(cells[len(headings) :]):
            raise RsfastError(f"{table}, line {line}: the cells do not fit the header. Check its quotes.")
        if any(cells) and cells != headings:
            cells += [""] * len(headings)
            yield line, {name: cells[column] for name, column in columns.items()}


def _find_header(table: Path, lines: list[str]) -> tuple[int, str]:
    """The first line that names a path and a label column, and the delimiter that it uses."""
    for (number, line), delimiter in product(enumerate(lines[:MOST_TITLE_LINES]), DELIMITERS):
        if {"path", "label"} <= _columns(line.split(delimiter)).keys():
            return number, delimiter
    raise RsfastError(f"{table} has no header that names its columns. Start it with the line: path,label")


def _columns(row: list[str]) -> dict[str, int]:
    cells = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
    return {
        name: cells.index(heading)
        for name, headings in HEADINGS.items()
        for heading in reversed(headings)
        if heading in cells
    }


def _locate(written: str, folder: Path) -> Path:
    """Paths start at the table's folder. One from another computer's drive is found there by its ending."""
    path = folder / Path(written.replace("\\", "/")).expanduser()
    windows = PureWindowsPath(written)
    if not windows.drive or path.exists():
        return path
    endings = (folder.joinpath(*windows.parts[start:]) for start in range(1, len(windows.parts)))
    return next((ending for ending in endings if ending.exists()), path)
