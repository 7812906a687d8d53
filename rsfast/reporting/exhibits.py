"""Which figures a report has, and what each one says."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from rsfast.reporting import charts, plates
from rsfast.reporting.charts import OA_AXIS, Point, Styles
from rsfast.reporting.naming import label
from rsfast.reporting.records import Result, RunRecord


@dataclass(frozen=True)
class Exhibit:
    name: str  # of its files
    title: str
    caption: str
    figure: Figure


def points_of(runs: Sequence[RunRecord], letters: Mapping[str, str]) -> list[Point]:
    """Every model once, though several students share a teacher. A run's own carries the run's number."""
    own = [
        Point(run.result, letters[run.test_set], str(number) if len(runs) > 1 else "")
        for number, run in enumerate(runs, start=1)
    ]
    relatives = [Point(each, letters[run.test_set]) for run in runs for each in run.relatives]
    return _distinct([*own, *relatives])


def comparisons(runs: Sequence[RunRecord], letters: Mapping[str, str], hardware: str) -> Iterator[Exhibit]:
    points = points_of(runs, letters)
    stages = [
        Point(stage, letters[run.test_set], stage.stage if stage.name == run.result.name else "")
        for run in runs
        for stage in run.stages
        if stage.data_share
    ]
    styles = Styles(points)

    def known(
        value: Callable[[Result], float | None], among: Sequence[Point], scale: float
    ) -> dict[int, float]:
        return {
            place: scale * x for place, point in enumerate(among) if (x := value(point.result)) is not None
        }

    for name, value, scale, axis, caption in (
        ("size", lambda each: each.parameters, 1e-6, "parameters, millions", "Bars are 95% intervals."),
        (
            "speed",
            lambda each: each.images_per_second,
            1,
            f"images per second\n{label(hardware, 44)}",
            "Timed briefly, in plain PyTorch.",
        ),
        (
            "training time",
            lambda each: each.training_seconds,
            1 / 60,
            "training time, minutes",
            "An ensemble's is its members' sum. A student's leaves out the training of its teachers.",
        ),
    ):
        if len(values := known(value, points, scale)) > 1:
            figure = charts.accuracy_against(values, axis, points, styles)
            yield Exhibit(f"accuracy-{name.replace(' ', '-')}", f"Accuracy against {name}", caption, figure)
    if len(points) > 1:
        values = known(lambda each: each.test["precision"], points, 100)
        figure = charts.with_diagonal(
            charts.accuracy_against(values, "mean precision, %", points, styles, linear=True)
        )
        caption = "Right of the diagonal, the mean of the classes' precisions exceeds the overall accuracy."
        yield Exhibit("precision-oa", "Precision against OA", caption, figure)
    growing = _distinct([*stages, *points])
    if len(set((values := known(lambda each: each.data_share, growing, 100)).values())) > 1:
        figure = charts.accuracy_against(
            values, "data trained on, %", growing, styles, linear=True, joined=True
        )
        caption = "The share is of all the images in the run's split, validation and test included."
        yield Exhibit("accuracy-data-share", "Accuracy against data share", caption, figure)


def training(run: RunRecord, styles: Styles) -> Iterator[Exhibit]:
    rows = [row for curve in run.curves.values() for row in curve]
    part = "test" if any("test_oa" in row for row in rows) else "validation"
    scored = any(f"{part}_oa" in row for row in rows)
    steps = " The dotted line starts the next step." * (len({row["step"] for row in rows}) > 1)
    if rows:
        columns = {"loss": "training", f"{part}_loss": part}
        caption = "The training objective" + f", and dashed, the log-loss on {part} images" * scored
        yield Exhibit(
            "loss", "Loss", f"{caption}.{steps}", charts.training_chart(run.curves, columns, "loss", styles)
        )
    if scored:
        figure = charts.training_chart(run.curves, {f"{part}_oa": part}, OA_AXIS, styles)
        yield Exhibit("accuracy", "Accuracy while training", f"On {part} images.{steps}", figure)
    if sweep := run.sweep:
        decides = "oa" if sweep.part == "test" else "loss"
        for column, title, axis in ("oa", "accuracy", OA_AXIS), ("loss", "log-loss", "log-loss"):
            caption = "The ensemble's weight was chosen by this." if column == decides else ""
            yield Exhibit(
                f"sweep-{column}", f"Weight sweep: {title}", caption, charts.sweep_chart(sweep, column, axis)
            )


def confusion(run: RunRecord) -> Exhibit:
    caption = "Per cent of each true class. Mistakes are orange, on a scale of their own."
    if len(run.classes) > plates.MOST_CLASSES:
        caption += f" These are the {plates.MOST_CLASSES} of {len(run.classes)} classes in the most mistakes."
    figure = plates.confusion_matrix(np.array(run.evaluation["confusion"]), run.classes)
    return Exhibit("confusion", "Confusion matrix", caption, figure)


def caveats(runs: Sequence[RunRecord]) -> str:
    """What a figure of these runs must say even when it is seen without the page."""
    holding = {
        "paper protocol": any(run.protocol == "paper" for run in runs),
        "different test sets: not comparable": len({run.test_set for run in runs}) > 1,
    }
    return "; ".join(caveat for caveat, holds in holding.items() if holds)


def _distinct(points: Sequence[Point]) -> list[Point]:
    first: dict[tuple[object, ...], Point] = {}
    for point in points:
        result = point.result
        first.setdefault((result.name, result.training_seconds, result.test["oa"], point.test_set), point)
    return list(first.values())
