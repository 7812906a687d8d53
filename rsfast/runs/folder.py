"""A run's folder: finding it, claiming it, and reading it once it is finished."""

import csv
import re
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rsfast.models.metrics import Scores
from rsfast.models.model_file import FORMAT, MODEL_NAME
from rsfast.runs.identity import Identity
from rsfast.runs.record import Record
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic, check_writable, read_json, remove_scratch, write_json
from rsfast.runtime.memory import memory_errors_explained
from rsfast.runtime.process import tuned_for_batches
from rsfast.runtime.ranks import Ranks
from rsfast.runtime.tensor_files import TensorFormat
from rsfast.training.checkpoint import Curve

SETTINGS, SPLIT, ENVIRONMENT, METRICS = "settings.json", "split.json", "environment.json", "metrics.json"
CURVES, CHECKPOINTS, TENSORBOARD, LOCK = "curves.csv", "checkpoints", "tensorboard", ".lock"
LOGITS_NAME = "logits.safetensors"
LOGITS = TensorFormat("logits", version=1, if_damaged="Delete its run folder to train that model again.")


@dataclass(frozen=True)
class Run:
    """A finished run. `metrics` is all of its metrics.json."""

    path: Path
    metrics: dict[str, Any]

    @classmethod
    def find(cls, path: Path) -> "Run | None":
        return cls(path, read_json(path / METRICS)) if holds_finished_run(path) else None

    def __fspath__(self) -> str:
        """So that a run will do wherever its folder does."""
        return str(self.path)

    def settings(self) -> dict[str, Any]:
        return read_json(self.path / SETTINGS)

    @property
    def model(self) -> Path:
        return self.path / MODEL_NAME

    @property
    def test(self) -> Scores:
        return self.record.test

    @cached_property
    def record(self) -> Record:
        return Record.from_json(self.metrics)

    def inside_another(self) -> Record:
        """Its record as a student's holds it."""
        return replace(self.record.brief(), run=str(self.path), model=str(self.model))

    def summary(self) -> dict[str, Any]:
        return self.inside_another().as_json()


@dataclass(frozen=True)
class RunFolder:
    """A run that is wanted: its folder, and all the settings that shape it."""

    folder: Path
    identity: Identity
    ranks: Ranks

    @classmethod
    def under(cls, runs: Path, label: str, identity: Identity, ranks: Ranks) -> "RunFolder":
        """That of a run with this identity, whichever release named it, or else a new one."""
        start = re.sub(r"[^A-Za-z0-9_.]+", "-", label)
        earlier = ranks.on_rank_zero(_with_identity, runs, start, identity)
        return cls(earlier or runs / f"{start}-{identity.digest()[:10]}", identity, ranks)

    def finished(self) -> Run | None:
        self._check_folder()
        return Run.find(self.folder)

    def get_or_make(self, work: Callable[[Path], Record]) -> Run:
        """The finished run, made by `work` if need be. It returns the record, whose file marks the end."""
        with ExitStack() as claim:
            if run := self.ranks.on_rank_zero(self._finished_or_claimed, claim):
                note(f"Reusing the finished run {self.folder}")
                return run
            started = time.monotonic()
            with memory_errors_explained(), tuned_for_batches():
                record = work(self.folder)
            return self.ranks.on_rank_zero(self._finish, replace(record, seconds=time.monotonic() - started))

    def _finished_or_claimed(self, claim: ExitStack) -> Run | None:
        if run := self.finished():
            replace(FORMAT, if_damaged=f"Restore it, or delete {run.path} to train it again.").read(run.model)
            return run
        folder, is_new = self.folder, not self.folder.exists()
        check_writable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            claim.enter_context(FileLock(folder / LOCK).acquire(timeout=0))
        except Timeout:
            raise RsfastError(f"Another command is working on {folder}. Wait for it to end.") from None
        if run := self.finished():  # by the command that held the lock a moment ago
            return run
        claim.callback(_clear_if_barren, folder, remove=is_new)
        remove_scratch(folder)
        write_json(folder / SETTINGS, self.identity.as_json())
        return None

    def _finish(self, record: Record) -> Run:
        write_json(self.folder / METRICS, record.as_json())
        shutil.rmtree(self.folder / CHECKPOINTS, ignore_errors=True)
        return Run(self.folder, read_json(self.folder / METRICS))

    def _check_folder(self) -> None:
        folder = self.folder
        if (folder / SETTINGS).exists():
            if differing := self.identity.differences(read_json(folder / SETTINGS)):
                raise RsfastError(
                    f"{folder} holds a run that differs in {', '.join(differing)}. Choose another --out."
                )
        elif folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
            raise RsfastError(
                f"{folder} is neither a run nor an empty folder. Move it, or choose another --out."
            )


def _with_identity(runs: Path, start: str, identity: Identity) -> Path | None:
    for path in sorted(runs.glob(f"{start}-*/{SETTINGS}")):
        with suppress(OSError, ValueError):  # another run's damage must not stop this one
            if not identity.differences(read_json(path)):
                return path.parent
    return None


def holds_finished_run(folder: Path) -> bool:
    return all((folder / name).exists() for name in (SETTINGS, METRICS, MODEL_NAME))


def _clear_if_barren(folder: Path, remove: bool) -> None:
    """A start that left nothing to resume from must not keep other settings out of the folder."""
    if any(folder.rglob("*.safetensors")):
        return
    for name in CHECKPOINTS, TENSORBOARD:
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in SETTINGS, SPLIT, ENVIRONMENT, CURVES, LOCK:
        (folder / name).unlink(missing_ok=True)
    if remove:
        shutil.rmtree(folder)


def write_curve(path: Path, curve: Curve) -> None:
    with atomic(path) as scratch, scratch.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({column: None for row in curve for column in row}))
        writer.writeheader()
        writer.writerows(curve)
