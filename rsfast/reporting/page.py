"""The report: one HTML page that needs no other file, and its figures beside it."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL.Image import Image

from rsfast.reporting import exhibits, plates
from rsfast.reporting.charts import Styles
from rsfast.reporting.drawing import ORANGE, FigureFolder, house_style, render
from rsfast.reporting.exhibits import Exhibit
from rsfast.reporting.intervals import intervals_of, wilson
from rsfast.reporting.records import ExperimentRecord, RunRecord
from rsfast.runtime.console import note
from rsfast.runtime.files import atomic

DETAILED_RUNS = 6  # later ones appear only in the scores and the comparisons
CSS_PIXELS_PER_INCH = 96


@dataclass(frozen=True)
class Report:
    runs: Sequence[RunRecord]
    experiments: Sequence[ExperimentRecord]
    hardware: str  # that the speeds were measured on


def write_report(report: Report, path: Path) -> list[Path]:
    """Returns the files of the figures."""
    runs, folder = report.runs, FigureFolder(path.with_name(f"{path.stem}-figures"))
    letters = _test_set_letters(runs)
    styles = Styles(exhibits.points_of(runs, letters))
    with house_style():
        comparisons = _shown(exhibits.comparisons(runs, letters, report.hardware), runs, folder)
        details = [
            _details(run, styles, folder, prefix=f"run{number}-" * (len(runs) > 1))
            for number, run in enumerate(runs[:DETAILED_RUNS], start=1)
        ]
    html = _template().render(
        **vars(report),
        letters=letters,
        comparisons=comparisons,
        details=details,
        figure_folder=folder.path.name if folder.files else None,
        version=metadata.version("rsfast"),
    )
    with atomic(path) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="replace")  # a file's name need not be Unicode
    folder.remove_stale()
    if lacking := "".join(sorted(folder.lacking_characters)[:5]):
        note(
            f"No installed font has some characters of the names ({lacking}), so the PDF and PNG figures "
            "show boxes for them; the page does not. Install a font that has them, such as Noto Sans CJK, "
            "and delete matplotlib's font cache."
        )
    return folder.files


def _test_set_letters(runs: Sequence[RunRecord]) -> dict[str, str]:
    """A, B, .., Z, AA, BB and so on. A report's only test set needs no letter."""
    test_sets = list(dict.fromkeys(run.test_set for run in runs))
    if len(test_sets) == 1:
        return {test_sets[0]: ""}
    return {each: ascii_uppercase[place % 26] * (1 + place // 26) for place, each in enumerate(test_sets)}


def _details(run: RunRecord, styles: Styles, folder: FigureFolder, prefix: str) -> dict[str, Any]:
    details = {
        "run": run,
        "training": _shown(exhibits.training(run, styles), [run], folder, prefix),
        "confusion": _shown([exhibits.confusion(run)], [run], folder, prefix)[0],
        "tsne": None,
    }
    if inspection := run.inspection:
        # The page lays the galleries out itself, so that they fit any screen.
        for name, gallery in ("saliency", inspection.saliency), ("mistakes", inspection.mistakes):
            if gallery.tiles:
                folder.save(prefix + name, plates.gallery_sheet(gallery))
        if embedding := inspection.embedding:
            tsne = Exhibit(
                "tsne", "t-SNE of the features", embedding.caption, plates.tsne_plot(embedding, run.classes)
            )
            details["tsne"] = _shown([tsne], [run], folder, prefix)[0]
    return details


def _shown(
    chosen: Iterable[Exhibit], runs: Sequence[RunRecord], folder: FigureFolder, prefix: str = ""
) -> list[dict[str, Any]]:
    """Saves each, and returns what the page needs of it."""
    shown = []
    for exhibit in chosen:
        if caveats := exhibits.caveats(runs):
            exhibit.figure.suptitle(caveats, x=0.99, ha="right", fontsize=6.5, color=ORANGE)
        folder.save(prefix + exhibit.name, exhibit.figure)
        width, height = (CSS_PIXELS_PER_INCH * exhibit.figure.get_size_inches()).round().astype(int)
        source = _figure_uri(exhibit.figure)
        shown.append(
            {
                "title": exhibit.title,
                "caption": exhibit.caption,
                "source": source,
                "width": width,
                "height": height,
            }
        )
    return shown


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rsfast.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"per_cent": _per_cent, "duration": _duration, "picture_uri": _picture_uri}
    return environment.get_template("report.html", globals={"intervals_of": intervals_of, "wilson": wilson})


def _per_cent(fraction: float, digits: int = 2) -> str:
    return f"{100 * fraction:.{digits}f}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _figure_uri(figure: Figure) -> str:
    return _uri("svg+xml", render(figure, "svg"))


def _picture_uri(picture: Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=85)
    return _uri("jpeg", content.getvalue())


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
