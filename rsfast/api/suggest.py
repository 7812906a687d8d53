"""The tiles most worth labelling next, or the labels most likely to be wrong."""

from pathlib import Path
from typing import Any

from rsfast.api.arguments import Sources, source_list
from rsfast.data.dataset import open_dataset
from rsfast.data.pool import read_pool
from rsfast.inference.predictor import StrPath
from rsfast.models.model_file import read_model
from rsfast.recipes.suggesting import labels_to_check, tiles_to_label
from rsfast.reporting.worksheet import check_worksheet, write_worksheet
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.errors import RsfastError

USUAL_COUNT = 50


def suggest(
    model: StrPath,
    paths: Sources = None,
    *,
    count: int = USUAL_COUNT,
    out: StrPath | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Among `paths`, the tiles to label next. Without any, the model's own dataset's doubtful labels.

    `out` names a CSV file, beside which a picture of the tiles is written.
    """
    if count < 1:
        raise RsfastError(f"--count must be 1 or more, not {count}.")
    if out:
        check_worksheet(Path(out))
    classifier, runtime = read_model(Path(model)), choose_runtime(device)
    card = classifier.card
    if sources := source_list(paths):
        found = tiles_to_label(classifier, read_pool(sources, card.layout, card.tile_size), count, runtime)
    else:
        card.check_input(data := open_dataset(card.dataset))
        found = labels_to_check(classifier, data, count, runtime)
    suggestions = [
        {"path": each.tile.path, "label": each.guess, "score": each.score}
        | ({"given": each.given} if each.given else {})
        for each in found
    ]
    return {"suggestions": suggestions, **(write_worksheet(Path(out), found, card) if out else {})}
