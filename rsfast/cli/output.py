"""Printing results: one JSON object for programs, tables for people."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    # Wide enough that a name or a path is never cut short.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def per_cent(fraction: float) -> str:
    return f"{100 * fraction:.2f}"


def print_scores(results: Mapping[Any, Mapping[str, Any]], protocol: str | None) -> None:
    """A row for each name, from its `test` scores and any `training_seconds`."""
    names = {"oa": "OA %", "kappa": "kappa %", "precision": "precision %", "recall": "recall %", "f1": "F1 %"}
    timed = any("training_seconds" in result for result in results.values())
    rows = []
    for name, result in results.items():
        seconds = f"{result['training_seconds']:,.0f}" if "training_seconds" in result else ""
        scores = (per_cent(result["test"][key]) for key in names)
        interval = " to ".join(map(per_cent, result["test"].get("interval", ())))
        rows.append([name, *scores, interval, result["test"]["samples"], *[seconds] * timed])
    print_table(["", *names.values(), "OA's 95% interval", "test images", *["training, s"] * timed], rows)
    if protocol == "paper":
        print("Paper protocol: choices are made on the test set, so these scores may flatter.")
