"""An experiment's results as Markdown, CSV and LaTeX. Names stay text in each."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rsfast.runtime.files import as_text_cell, atomic, check_output, write_json

RESULT = "result.json"
CSV_COLUMNS = "row", "column", "unit", "mean", "deviation", "seeds", "paper"
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
} | {character: "\\" + character for character in "&%$#_{}"}


def grid(result: dict[str, Any]) -> list[list[str]]:
    """The header, then a line for each row: mean ± deviation, and the paper's figure where there is one."""
    cells = {(each["row"], each["column"]): each for each in result["rows"]}
    rows, columns = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    columns = result.get("columns", columns)  # the first row may lack some
    with_paper = any(each["paper"] is not None for each in cells.values())
    lines = [["", *(title for column in columns for title in [column, "paper"][: 1 + with_paper])]]
    for row in rows:
        line = [row]
        for each in (cells.get((row, column)) for column in columns):
            if not each:
                line += [""] * (1 + with_paper)
                continue
            scale, unit = (100, "") if each["unit"] == "%" else (1, " s")
            deviation = "" if each["deviation"] is None else f" ± {scale * each['deviation']:.2f}"
            line.append(f"{scale * each['mean']:.2f}{deviation}{unit}")
            line += ["" if each["paper"] is None else f"{scale * each['paper']:.2f}{unit}"] * with_paper
        lines.append(line)
    return lines


def markdown_table(lines: Sequence[Sequence[str]]) -> str:
    header, *body = ("| " + " | ".join(map(_markdown_text, line)) + " |" for line in lines)
    return "\n".join([header, "|" + "---|" * len(lines[0]), *body])


def check_folder(folder: Path) -> None:
    """Tables may be replaced only beside the result of an earlier experiment."""
    check_output(folder / RESULT, rb'"comparable": ')
    for name in () if (folder / RESULT).exists() else ("table.md", "table.tex", "table.csv"):
        check_output(folder / name, rb"(?!)")


def write_tables(folder: Path, result: dict[str, Any]) -> None:
    write_json(folder / RESULT, result)  # first, since it shows whose the other files are
    lines, notes = grid(result), " ".join(result["notes"])
    markdown = f"# {_markdown_text(result['title'])}\n\n{markdown_table(lines)}\n\n{_markdown_text(notes)}\n"
    for name, text in ("table.md", markdown), ("table.tex", _latex(lines, f"{result['title']}. {notes}")):
        with atomic(folder / name) as scratch:
            scratch.write_text(text, encoding="utf-8")
    with atomic(folder / "table.csv") as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*CSV_COLUMNS, "notes"])
        for each in result["rows"]:
            cells = [*map((each | {"unit": each["unit"].replace("%", "fraction")}).get, CSV_COLUMNS), notes]
            writer.writerow([as_text_cell(cell) if isinstance(cell, str) else cell for cell in cells])


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", text)


def _latex(lines: list[list[str]], caption: str) -> str:
    escapes = str.maketrans(_LATEX)
    header, *body = (" & ".join(cell.translate(escapes) for cell in line) + r" \\" for line in lines)
    opening = [
        r"\begin{table}",
        rf"\caption{{{caption.translate(escapes)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}",
    ]
    return "\n".join(
        [*opening, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""]
    )
