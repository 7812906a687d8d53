"""`report`: one HTML page on runs and experiments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rsfast.experiments.tables import RESULT, grid
from rsfast.models.model_file import MODEL_NAME
from rsfast.reporting.naming import without_folders
from rsfast.reporting.page import DETAILED_RUNS, Report, write_report
from rsfast.reporting.reading import record_of
from rsfast.reporting.records import ExperimentRecord, RunRecord
from rsfast.reporting.stopwatch import Stopwatch
from rsfast.runs.folder import SETTINGS, Run, holds_finished_run
from rsfast.runtime.console import note
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import check_output, digest, home, read_json

Subject = Run | str | Path


def report(
    runs: Subject | Sequence[Subject],
    *more: Subject,
    out: str | Path | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Write a page on `runs`: run folders, their model files, or folders that `reproduce` wrote."""
    given = [*([runs] if isinstance(runs, Subject) else runs), *more]
    folders = list(dict.fromkeys(map(_folder_of, given)))
    path = _page_path(folders, out)
    check_output(path, rb" rsfast</title>")
    stopwatch = Stopwatch(choose_runtime(device))
    records: list[RunRecord] = []
    experiments = []
    for folder in folders:
        try:
            if run := Run.find(folder):
                note(f"Reading {folder}")
                records.append(record_of(run, stopwatch, detailed=len(records) < DETAILED_RUNS))
            else:
                experiments.append(_experiment(folder))
        except (ValueError, FileNotFoundError, KeyError) as error:
            raise RsfastError(
                f"The records in {folder} are damaged ({error.__cause__ or error!r}). "
                "Restore them, or delete the folder and run its command again."
            ) from error
    figures = write_report(Report(records, experiments, stopwatch.hardware), path)
    missing = [f"{record.title}: {sentence}" for record in records for sentence in record.missing]
    for line in missing:
        note(line)
    return {"path": str(path), "figures": list(map(str, figures)), "missing": missing}


def _folder_of(subject: Subject) -> Path:
    path = Path(subject).expanduser().resolve()
    if not path.exists():
        raise RsfastError(f"{subject} does not exist. Give a run folder; `rsfast info` lists them.")
    folder = path if path.is_dir() else path.parent
    if holds_finished_run(folder) and (path.is_dir() or path.name == MODEL_NAME):
        return folder
    if (folder / RESULT).exists() and (path.is_dir() or path.name == RESULT):
        return folder
    if path.is_dir() and (folder / SETTINGS).exists():
        raise RsfastError(f"The run in {subject} has not finished. Run its command again, which resumes it.")
    raise RsfastError(
        f"{subject} is no run. Give a run folder, or the {MODEL_NAME} inside one; `rsfast info` lists them. "
        "`rsfast evaluate` scores a model file on its own."
    )


def _page_path(folders: Sequence[Path], out: str | Path | None) -> Path:
    if not folders:
        raise RsfastError("No run was named. Give one or more run folders.")
    if out is None and len(folders) == 1:
        return folders[0] / "report.html"
    if out is None:
        return home() / "reports" / f"report-{digest(list(map(str, folders)))[:10]}.html"
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise RsfastError(f"--out takes the name of an .html file, not {out}.")
    return path


def _experiment(folder: Path) -> ExperimentRecord:
    result = read_json(folder / RESULT)
    table = [list(map(without_folders, line)) for line in grid(result)]
    return ExperimentRecord(result["title"], table, result["notes"])
