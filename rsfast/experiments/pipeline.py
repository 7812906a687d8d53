"""A pipeline: a table of experiments, as a TOML file of rows, columns and published figures."""

import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from rsfast.models.classifier import Protocol
from rsfast.runtime.errors import RsfastError
from rsfast.training.settings import Count, Validated

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the files inside the package, and a checkout beside it.
FOLDER = _PACKAGE / "pipelines" if (_PACKAGE / "pipelines").is_dir() else _PACKAGE.parent / "pipelines"

Variant = Literal["plain", "skewed", "foreign", "random", "suggested"]


@dataclass(frozen=True)
class Column:
    data: str = ""  # none for timings
    train_ratio: float | None = None
    set: dict[str, Any] = field(default_factory=dict)
    title: str = ""
    labels_per_class: int | None = None
    variant: Variant = "plain"
    rows: list = field(default_factory=list)  # the names of those that it has, if not all
    most_seeds: int | None = None

    def __post_init__(self) -> None:
        if self.variant not in get_args(Variant) or (self.variant != "plain" and not self.labels_per_class):
            raise RsfastError(f"a variant is one of {', '.join(get_args(Variant))}, with labels_per_class.")

    def has(self, row: "Row") -> bool:
        return not self.rows or row.name in self.rows

    @property
    def name(self) -> str:
        return self.title or (Path(self.data).name or "time") + (
            f" {100 * self.train_ratio:g}%" if self.train_ratio else ""
        )


@dataclass(frozen=True)
class Row(Validated):
    name: str
    command: Literal["train", "member", "teach", "distill", "two-speed", "bench"]
    recipe: str = "fast"
    model: str = ""  # `distill` chooses one if none is given
    teachers: str = "teacher"  # and these, if they are empty
    unlabelled: bool = True  # whether teachers and students learn from the tiles whose labels are withheld
    set: dict = field(default_factory=dict)
    score: str = "test.oa"  # a path into the run's metrics
    unit: Literal["%", "s"] = "%"
    paper: list = field(default_factory=list)  # a figure for each column, where the paper has them


@dataclass(frozen=True)
class Pipeline(Validated):
    name: str
    title: str
    seeds: Count
    columns: list
    rows: list
    protocol: Protocol = "paper"
    one_split: bool = False  # the seeds share the split, and differ in the labels that they draw from it


def pipeline_names() -> list[str]:
    return sorted((path.stem for path in FOLDER.glob("*.toml")), key=lambda name: (name[:3], len(name), name))


def read_pipeline(name_or_path: str, models: list[str] | None = None) -> Pipeline:
    """`models` replaces the pipeline's own list, each of which gets every row."""
    path = FOLDER / f"{name_or_path}.toml" if name_or_path in pipeline_names() else Path(name_or_path)
    if not path.is_file():
        raise RsfastError(
            f"There is no pipeline '{name_or_path}'. Give a TOML file, or one of "
            f"{', '.join(pipeline_names())}."
        )
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        defaults, own_models = content.pop("defaults", {}), content.pop("models", None)
        rows = [Row(**defaults | row) for row in content.pop("rows", [])]
        columns = [Column(**column) for column in content.pop("columns", [{}])]
        if models and not own_models:
            raise RsfastError(
                "its rows name their own models, so choose among them with --row, not --models."
            )
        if own_models:
            rows = [
                replace(row, name=f"{model}: {row.name}", model=model)
                for model in models or own_models
                for row in rows
            ]
        if not rows or len({row.name for row in rows}) < len(rows):
            raise RsfastError("it needs rows, each with a name of its own.")
        if len({column.name for column in columns}) < len(columns):
            raise RsfastError("columns that share their data and ratio each need a `title` of their own.")
        if any(len(row.paper) not in (0, len(columns)) for row in rows):
            raise RsfastError("`paper` needs one figure for each column.")
        return Pipeline(name=path.stem, columns=columns, rows=rows, **content)
    except (ValueError, TypeError, RsfastError) as error:
        raise RsfastError(f"Cannot use the pipeline {path}: {error}") from error
