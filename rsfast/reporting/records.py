"""What a report is made from. Nothing here holds a model, a dataset or a path."""

from dataclasses import dataclass, field

import numpy as np
from PIL.Image import Image

from rsfast.models.metrics import Evaluation, Scores

Curve = list[dict[str, float]]  # a row for each epoch, without the columns that it did not measure


@dataclass(frozen=True)
class Result:
    """A scored model: a row of a table and a point of a chart. None stands for unknown."""

    name: str
    test: Scores
    stage: str = ""
    data_share: float | None = None  # of the split's images, that it trained on
    training_seconds: float | None = None
    parameters: int | None = None
    images_per_second: float | None = None
    confusion: list[list[int]] | None = None
    remark: str = ""


@dataclass(frozen=True)
class Sweep:
    weight_name: str
    part: str  # of the split, that it was measured on
    rows: list[dict[str, float]]
    chosen: float


@dataclass(frozen=True)
class Tile:
    picture: Image
    lines: tuple[str, ...]
    wrong: bool = False


@dataclass(frozen=True)
class Gallery:
    caption: str
    tiles: list[Tile]  # row by row
    headings: tuple[str, ...] = ()  # of the rows; without them the tiles form one list


@dataclass(frozen=True)
class Embedding:
    caption: str
    points: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Inspection:
    """What only the images themselves can show."""

    saliency: Gallery
    mistakes: Gallery
    embedding: Embedding | None


@dataclass(frozen=True)
class RunRecord:
    title: str
    protocol: str
    test_set: str  # the same for runs whose scores compare
    facts: dict[str, str]
    evaluation: Evaluation
    result: Result
    relatives: list[Result] = field(default_factory=list)  # its teacher and any members
    stages: list[Result] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)
    sweep: Sweep | None = None
    inspection: Inspection | None = None
    missing: list[str] = field(default_factory=list)  # sentences on what cannot be shown, and why

    @property
    def classes(self) -> list[str]:
        return list(self.evaluation["per_class"])


@dataclass(frozen=True)
class ExperimentRecord:
    title: str
    table: list[list[str]]  # the header first
    notes: list[str]
