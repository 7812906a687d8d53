"""Benchmark rows as text, for the terminal and the manual alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "subject": ("subject", str),
    "implementation": ("implementation", str),
    "parameters": ("parameters, M", lambda count: f"{count / 1e6:.1f}"),
    "macs": ("multiply-adds, G", lambda count: f"{count / 1e9:.2f}"),
    "precision": ("precision", str),
    "batch": ("batch", str),
    "images_per_second": ("images/s", "{:,.0f}".format),
    "spread": ("spread", "{:.0%}".format),
    "share_of_model": ("of the model's rate", "{:.0%}".format),
    "table_seconds": ("25,200 images, s", "{:,.1f}".format),
    "paper_seconds": ("paper's GPU, s", "{:.1f}".format),
    "latency_ms": ("batch 1, ms", "{:.1f}".format),
    "relative_error": ("logit error", "{:.0e}".format),
    "max_error": ("pixel error", "{:.0e}".format),
    "loss": ("last loss", "{:.2f}".format),
    "oa": ("OA %", lambda share: f"{100 * share:.1f}"),
    "peak_memory_mb": ("peak memory, MB", "{:,.0f}".format),
    "first_call_seconds": ("first call, s", "{:.1f}".format),
}


def tabulate(rows: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header and the cells, in those columns that any row has a value for."""
    columns = {
        key: column for key, column in _COLUMNS.items() if any(row.get(key) is not None for row in rows)
    }
    cells = [
        ["" if row.get(key) is None else text(row[key]) for key, (_, text) in columns.items()] for row in rows
    ]
    return [title for title, _ in columns.values()], cells
