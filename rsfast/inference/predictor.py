"""Labels for image files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch

from rsfast.data.images import find_images, read_images
from rsfast.data.sources.files import ImageFile
from rsfast.inference.engine import TTA_VIEWS, Engine
from rsfast.inference.precision import trial_sample
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import note, progress
from rsfast.runtime.device import Precision, Runtime
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.process import tuned_for_batches

StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]


class Guess(TypedDict):
    label: str
    confidence: float


class Prediction(Guess):
    path: str
    top: NotRequired[list[Guess]]  # the likeliest classes, where more than one was asked for


class _Batch(NamedTuple):
    paths: Sequence[str]
    images: torch.Tensor


class UnreadableImagesError(RsfastError):
    """Some files gave no prediction. Those of the others are in `predictions`."""

    def __init__(self, errors: Sequence[RsfastError], predictions: list[Prediction]) -> None:
        lines = [f"{len(errors)} of {len(errors) + len(predictions)} files gave no prediction:", *errors]
        super().__init__("\n  ".join(map(str, lines)))
        self.predictions = predictions


class Predictor:
    """A trained model, ready for files. `module` is the PyTorch model, for NCHW images in 0..1."""

    def __init__(self, module: Classifier, runtime: Runtime) -> None:
        self.module = module
        self.classes = module.card.classes
        self.engine = Engine(module, runtime)

    def predict(
        self, paths: Paths, top: int = 1, *, tta: bool = False, precision: Precision = "fp32"
    ) -> list[Prediction]:
        """One prediction for each image in `paths`, which are files, folders or archives."""
        return gathered(self.stream(paths, top, tta=tta, precision=precision))

    def stream(
        self, paths: Paths, top: int = 1, *, tta: bool = False, precision: Precision = "fp32"
    ) -> Iterator[Prediction | RsfastError]:
        """Each image's prediction as soon as it is made, or else the error that names the file."""
        if top < 1:
            raise RsfastError(f"--top must be 1 or more, not {top}.")
        if precision not in ("fp32", "bf16"):
            raise RsfastError(f"Unknown precision '{precision}'. Choose fp32 or bf16.")
        return self._stream(_files_in(paths), top, tta, precision)

    def embed(self, paths: Paths) -> np.ndarray:
        """What the classifier is given: a row for each image, in the order of `predict`."""
        files, rows = _files_in(paths), []
        route = self._embedder.route(len(files))
        with self._working("Embedding", files) as advance:
            for each in self._batches(files, len(files)):
                if isinstance(each, RsfastError):
                    raise each  # a missing row would shift all later ones
                rows.append(route(each.images).cpu())
                advance(len(each.paths))
        return torch.cat(rows).numpy()

    @cached_property
    def _embedder(self) -> Engine:
        return Engine(self.module.without_heads(), self.engine.runtime)

    def _stream(
        self, files: list[ImageFile], top: int, tta: bool, precision: Precision
    ) -> Iterator[Prediction | RsfastError]:
        views = len(files) * (TTA_VIEWS if tta else 1)
        if precision != "fp32":
            sample = self._batches(trial_sample(files), views)
            precision = self.engine.lowest_precision(
                views, (each.images for each in sample if isinstance(each, _Batch))
            )
            note(f"This job runs in {precision}: half precision needs a long job, and must pass a trial.")
        route = self.engine.route(len(files), precision, tta)
        with self._working("Predicting", files) as advance:
            for each in self._batches(files, views):
                if isinstance(each, RsfastError):
                    yield each
                    advance(1)
                else:
                    yield from self._predictions(each.paths, route(each.images), top)
                    advance(len(each.paths))

    @contextmanager
    def _working(self, title: str, files: list[ImageFile]) -> Iterator[Callable[[int], None]]:
        """For a single batch, tuning the process would cost more than it saves."""
        tuning = tuned_for_batches() if len(files) > self.engine.batch_size else nullcontext()
        with tuning, progress(title, len(files)) as advance:
            yield advance

    def _batches(self, files: list[ImageFile], views: int) -> Iterator[_Batch | RsfastError]:
        results = self._read(files)
        while batch := list(islice(results, self.engine.batch_size)):
            yield from (each for each in batch if isinstance(each, RsfastError))
            if readable := [each for each in batch if not isinstance(each, RsfastError)]:
                paths, images = zip(*readable, strict=True)
                yield _Batch(paths, self.engine.batch_of(np.stack(images), views))

    def _read(self, files: list[ImageFile]) -> Iterator[tuple[str, np.ndarray] | RsfastError]:
        for file, image in zip(files, read_images(files, self.module.card.layout), strict=True):
            yield image if isinstance(image, RsfastError) else (file.name, image)

    def _predictions(self, paths: Sequence[str], logits: torch.Tensor, top: int) -> Iterator[Prediction]:
        likeliest = self.module.card.task.answers(logits, top)
        for path, confidences, labels in zip(paths, *(each.tolist() for each in likeliest), strict=True):
            guesses = [
                Guess(label=self.classes[label], confidence=confidence)
                for label, confidence in zip(labels, confidences, strict=True)
            ]
            prediction = Prediction(path=path, **guesses[0])
            if top > 1:
                prediction["top"] = guesses
            yield prediction


def _files_in(paths: Paths) -> list[ImageFile]:
    return find_images(list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)))


def gathered(results: Iterable[Prediction | RsfastError]) -> list[Prediction]:
    predictions: list[Prediction] = []
    errors: list[RsfastError] = []
    for each in results:
        if isinstance(each, RsfastError):
            errors.append(each)
        else:
            predictions.append(each)
    if errors:
        raise UnreadableImagesError(errors, predictions)
    return predictions
