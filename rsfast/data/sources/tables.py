"""A CSV of paths and labels, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from rsfast.data.labels import GROUP_FIELDS, is_missing
from rsfast.data.sources.files import ImageFile, composed, read_text, system_spelling
from rsfast.data.sources.listing import PART_BY_SPELLING, Listing, Sample
from rsfast.runtime.errors import RsfastError

TABLE_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 100
HEADINGS = {  # in order of preference, without case, spaces or punctuation
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "category", "choice", "labels", "tag", "tags"),
    "split": ("split", "subset", "set"),
    "group": tuple(f"{name}{end}" for name in GROUP_FIELDS for end in ("", "id", "name")),
}


def list_table(table: Path) -> Listing:
    rows = list(_rows(table))
    has_split = any(row.get("split") for _, row in rows)
    samples: dict[Path, Sample] = {}
    problems = []
    for line, row in rows:
        part = PART_BY_SPELLING.get(row.get("split", "").lower(), "")
        if not row["path"] or is_missing(row["label"]):
            problems.append(f"line {line} has no {'label' if row['path'] else 'path'}")
        elif has_split and not part:
            problems.append(f"line {line} has the split '{row['split']}', not train, val or test")
        else:
            path = _locate(system_spelling(row["path"]), table.parent)
            name = (path.relative_to(table.parent) if path.is_relative_to(table.parent) else path).as_posix()
            label, group = composed(_only_choice(row["label"])), composed(row.get("group", ""))
            group = "" if is_missing(group) else group
            sample = Sample(composed(name), ImageFile.at(path).decode, label, part, group)
            first = samples.setdefault(path, sample)
            if (first.label, first.part, first.group) != (label, part, group):
                problems.append(f"line {line} lists {name} again, with another label, split or group")
    if problems:
        raise RsfastError("\n  ".join([f"Mend or remove these rows of {table}:", *problems]))
    if not samples:
        raise RsfastError(f"{table} has a header and no rows. Add a row for each image.")
    return Listing(sorted(samples.values(), key=lambda sample: sample.path))


def _rows(table: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = read_text(table).splitlines(keepends=True)
    start, delimiter = _find_header(table, lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header, *rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise RsfastError(f"{table}, line {start + reader.line_num}: {error}. Check its quotes.") from error

    headings, columns = header[1], _columns(header[1])
    # A column such as `site` that never varies describes the table, and does not make it one group.
    is_implied = "group" in columns and not headings[columns["group"]].lower().startswith("group")
    if is_implied and len({tuple(cells[columns["group"] :][:1]) for _, cells in rows if any(cells)}) == 1:
        del columns["group"]
    for line, cells in rows:
        if any(cells[len(headings) :]):
            raise RsfastError(f"{table}, line {line}: the cells do not fit the header. Check its quotes.")
        if any(cells) and cells != headings:
            cells += [""] * len(headings)
            row = {name: cells[column] for name, column in columns.items()}
            if "label" not in row:
                ticked = (
                    name
                    for at, name in enumerate(headings)
                    if at not in columns.values() and cells[at] == "1"
                )
                row["label"] = ";".join(ticked)
            yield line, row


def _find_header(table: Path, lines: list[str]) -> tuple[int, str]:
    """The first line that names a path and a label column, and the delimiter that it uses."""
    for (number, line), delimiter in product(enumerate(lines[:MOST_TITLE_LINES]), DELIMITERS):
        columns, below = _columns(line.split(delimiter)), "".join(lines[number + 1 : number + 2])
        ticks = [cell.strip() for at, cell in enumerate(below.split(delimiter)) if at not in columns.values()]
        has_a_column_for_each_class = len(ticks) > 1 and set(ticks) <= {"0", "1"}
        if "path" in columns and ("label" in columns or has_a_column_for_each_class):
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


def _only_choice(label: str) -> str:
    """Labelling tools write even one label as a list, or as {"choices": [..]}."""
    only = re.fullmatch(r"""(?:\{"choices": *)?\[(["'])([^"']*)\1\]\}?""", label)
    return only[2] if only else label


def _locate(written: str, folder: Path) -> Path:
    """Paths start at the table's folder. One from another computer is found there by its ending."""
    path = folder / Path(written.replace("\\", "/")).expanduser()
    windows = PureWindowsPath(written)
    if not windows.anchor or path.exists():
        return path
    # Label Studio writes the address at which it serves a file.
    parts = PureWindowsPath(unquote(written).replace("?d=", "")).parts
    endings = (folder.joinpath(*parts[start:]) for start in range(1, len(parts)))
    return next((ending for ending in endings if ending.exists()), path)
