"""The papers' experiments."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Unpack

from rsfast.api.arguments import Data, Models, model_list
from rsfast.api.training import Options, sort_options
from rsfast.benchmarks.inference import TABLE_IMAGES
from rsfast.data.dataset import open_dataset
from rsfast.experiments.experiment import Experiment
from rsfast.experiments.pipeline import read_pipeline
from rsfast.experiments.tables import check_folder, write_tables
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import digest, home
from rsfast.runtime.ranks import Ranks


def reproduce(
    pipeline: str | Path,
    data: Data = None,
    *,
    seeds: int | None = None,
    rows: Sequence[str] = (),
    models: Models = None,
    images: int = TABLE_IMAGES,
    plan: bool = False,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Run a pipeline over seeds and write its table. With `plan`, only say what that would take."""
    if images < 1 or (seeds is not None and seeds < 1):
        raise RsfastError("--seeds and --images must be 1 or more.")
    chosen = read_pipeline(str(pipeline), model_list(models))
    fields, overrides, out = sort_options(options)
    if out and not plan:
        check_folder(out)
    dataset = None if data is None else open_dataset(data)
    experiment = Experiment(
        chosen, fields, overrides, dataset, seeds, [rows] if isinstance(rows, str) else rows, images
    )
    ranks = Ranks.join(fields["runtime"].device)
    work = ranks.on_rank_zero(experiment.plan)
    result = {
        "title": chosen.title,
        "notes": experiment.notes(),
        "comparable": not experiment.departures(),
        "plan": work,
        "columns": [each.name for each in experiment.columns],
        "rows": [],
    }
    _show(result)
    if plan:
        return result
    experiment.spread_over(ranks)
    result |= {"rows": ranks.on_rank_zero(experiment.run), "environment": fields["runtime"].describe()}
    folder = out or home() / "experiments" / f"{chosen.name}-{digest([result['rows'], result['notes']])[:10]}"
    ranks.on_rank_zero(write_tables, folder, result)
    return result | {"path": str(folder)}


def _show(result: dict[str, Any]) -> None:
    work = result["plan"]
    note(result["title"])
    left: dict[str, list[float]] = {}
    for each in work["trainings"]:
        if not each["finished"]:
            taught = f" from {','.join(each['teachers'])}" if each["teachers"] else ""
            name = (
                f"{each['model']}{taught}"
                + ", {epochs} epochs over {images:,} images of {dataset}".format(**each)
            )
            left.setdefault(name, []).append(each["seconds"])
    for name, seconds in left.items():
        note(f"  {len(seconds)} x {name}: {timedelta(seconds=round(sum(seconds)))}")
    to_do = (
        f"{work['timings']} timings"
        if work["timings"]
        else f"{sum(map(len, left.values()))} of {len(work['trainings'])} trainings"
    )
    note(
        f"To do: {to_do}. At this device's eager speed, roughly {timedelta(seconds=round(work['seconds']))}."
    )
    note(" ".join(result["notes"]))
