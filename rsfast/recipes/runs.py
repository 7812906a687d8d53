"""Run folders. A run is named by all that shapes its result, so a stale one is never reused."""

import csv
import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from rsfast.inference.metrics import Scores
from rsfast.models.model_file import MODEL_NAME
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic, read_json, write_json
from rsfast.training.checkpoint import Curve

SETTINGS, SPLIT, ENVIRONMENT, METRICS = "settings.json", "split.json", "environment.json", "metrics.json"
CURVES, CHECKPOINTS, LOCK = "curves.csv", "checkpoints", ".lock"


@dataclass(frozen=True)
class Run:
    """A finished run. `metrics` is all of its metrics.json."""

    path: Path
    metrics: dict[str, Any]

    @classmethod
    def find(cls, path: Path) -> "Run | None":
        finished = (path / METRICS).exists() and (path / MODEL_NAME).exists()
        return cls(path, read_json(path / METRICS)) if finished else None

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

    @classmethod
    def named(cls, home: Path, label: str, settings: dict[str, Any], out: Path | None = None) -> "Order":
        name = f"{re.sub(r'[^A-Za-z0-9_.]+', '-', label)}-{digest(settings)[:10]}"
        return cls(out or home / "runs" / name, json.loads(json.dumps(settings)))

    def finished(self) -> Run | None:
        self._check_folder()
        return Run.find(self.folder)

    def fill(self, work: Callable[[Path], dict[str, Any]]) -> Run:
        """The finished run, made by `work` if need be. It returns the metrics, whose file marks the end."""
        if run := self.finished():
            note(f"Reusing the finished run {self.folder}")
            return run
        folder, is_new = self.folder, not self.folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / LOCK).acquire(timeout=0)
        except Timeout:
            raise RsfastError(f"Another command is working on {folder}. Wait for it to end.") from None
        started = time.monotonic()
        try:
            with lock:
                write_json(folder / SETTINGS, self.settings)
                metrics = work(folder) | {"seconds": time.monotonic() - started}
                write_json(folder / METRICS, metrics)
                shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
        except BaseException as error:
            if not any(folder.rglob("*.safetensors")):
                _clear(folder, remove=is_new)  # there is nothing in it to resume from
            if isinstance(error, torch.OutOfMemoryError):
                raise RsfastError(
                    "The GPU ran out of memory. Lower --batch-size, or choose smaller models."
                ) from error
            raise
        return Run(folder, read_json(folder / METRICS))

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
            raise RsfastError(f"{folder} is neither a run nor an empty folder. Choose another --out.")


def _clear(folder: Path, remove: bool) -> None:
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
