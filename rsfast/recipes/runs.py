"""Run folders. A run is named by all that shapes its result, so a stale one is never reused."""

import csv
import hashlib
import json
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rsfast.inference.metrics import Scores
from rsfast.models.model_file import FORMAT, MODEL_NAME
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic, read_json, remove_scratch, write_json
from rsfast.runtime.memory import memory_errors_explained
from rsfast.runtime.ranks import Ranks
from rsfast.training.checkpoint import Curve

SETTINGS, SPLIT, ENVIRONMENT, METRICS = "settings.json", "split.json", "environment.json", "metrics.json"
CURVES, CHECKPOINTS, TENSORBOARD, LOCK = "curves.csv", "checkpoints", "tensorboard", ".lock"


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
        return self.metrics["test"]

    def summary(self) -> dict[str, Any]:
        return {"run": str(self.path), "model": str(self.model), **brief(self.metrics)}


@dataclass(frozen=True)
class Order:
    """A run that is wanted: its folder, and all the settings that shape it."""

    folder: Path
    settings: dict[str, Any]
    ranks: Ranks

    def finished(self) -> Run | None:
        self._check_folder()
        return Run.find(self.folder)

    def fill(self, work: Callable[[Path], dict[str, Any]]) -> Run:
        """The finished run, made by `work` if need be. It returns the metrics, whose file marks the end."""
        with ExitStack() as claim:
            if run := self.ranks.once(self._finished_or_claimed, claim):
                note(f"Reusing the finished run {self.folder}")
                return run
            started = time.monotonic()
            with memory_errors_explained():
                metrics = work(self.folder)
            return self.ranks.once(self._finish, metrics | {"seconds": time.monotonic() - started})

    def _finished_or_claimed(self, claim: ExitStack) -> Run | None:
        if run := self.finished():
            replace(FORMAT, if_damaged=f"Restore it, or delete {run.path} to train it again.").read(run.model)
            return run
        folder, is_new = self.folder, not self.folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            claim.enter_context(FileLock(folder / LOCK).acquire(timeout=0))
        except Timeout:
            raise RsfastError(f"Another command is working on {folder}. Wait for it to end.") from None
        if run := self.finished():  # by the command that held the lock a moment ago
            return run
        claim.callback(_clear_if_barren, folder, remove=is_new)
        remove_scratch(folder)
        write_json(folder / SETTINGS, self.settings)
        return None

    def _finish(self, metrics: dict[str, Any]) -> Run:
        write_json(self.folder / METRICS, metrics)
        shutil.rmtree(self.folder / CHECKPOINTS, ignore_errors=True)
        return Run(self.folder, read_json(self.folder / METRICS))

    def _check_folder(self) -> None:
        folder = self.folder
        if (folder / SETTINGS).exists():
            found = read_json(folder / SETTINGS)
            if differing := [
                key for key in self.settings | found if self.settings.get(key) != found.get(key)
            ]:
                raise RsfastError(
                    f"{folder} holds a run that differs in {', '.join(differing)}. Choose another --out."
                )
        elif folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
            raise RsfastError(
                f"{folder} is neither a run nor an empty folder. Move it, or choose another --out."
            )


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


def brief(metrics: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metrics.items() if key not in ("per_class", "confusion")}


def write_curve(path: Path, curve: Curve) -> None:
    with atomic(path) as scratch, scratch.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({column: None for row in curve for column in row}))
        writer.writeheader()
        writer.writerows(curve)


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
