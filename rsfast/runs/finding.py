"""Finding the runs that a run rests on. Any may be gone, or have changed."""

from pathlib import Path

from rsfast.runs.folder import METRICS, Run
from rsfast.runs.record import Record
from rsfast.runtime.files import file_digest, home


class MissingError(Exception):
    """Its message goes on the page, so it names no path."""


def find_teacher(run: Run) -> Run:
    """Where it was, or beside the student if both have moved; and only the very model that taught."""
    recorded = Path(run.record.teacher.run or "") if run.record.teacher else Path()
    found = [each for folder in (recorded, run.path.parent / recorded.name) if (each := _finished(folder))]
    for teacher in found:
        if run.settings()["teacher"] == f"file:{file_digest(teacher.model)}":
            return teacher
    raise MissingError(f"The teacher ({recorded.name}) {'has changed' if found else 'is gone'}")


def find_member(run: Run, member: Record) -> Run | None:
    """An ensemble keeps no path to a member's run, but no other run has its scores and training time."""
    for runs in dict.fromkeys([run.path.parent, home() / "runs"]):
        for path in runs.glob(f"train-*/{METRICS}"):
            found = _finished(path.parent)
            if found and (found.test, found.record.training_seconds) == (
                member.test,
                member.training_seconds,
            ):
                return found
    return None


def _finished(folder: Path) -> Run | None:
    try:
        run = Run.find(folder)
        return run if run and run.test else None
    except (OSError, ValueError, KeyError):  # another run's damage must not stop this one's report
        return None
