"""Labels for image files."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch

from rsfast.augment.augmenter import scaled
from rsfast.data.images import find_images, read_images
from rsfast.data.sources.files import ImageFile
from rsfast.imagery.units import check_scaling
from rsfast.inference.frozen import Frozen, batch_size_for, freeze_for_scoring, is_large_job
from rsfast.inference.precision import lowest_that_agrees, precision_to_try, trial_sample
from rsfast.inference.turns import VIEWS, with_turns
from rsfast.kernels.raw_batch import RawBatch
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import note, progress
from rsfast.runtime.device import Precision, Runtime
from rsfast.runtime.errors import RsfastError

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
        self._runtime = runtime
        self._batch_size = batch_size_for(module, runtime, sys.maxsize)
        self._frozen: dict[tuple[bool, Precision], Frozen] = {}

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
        files = find_images(list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)))
        return self._stream(files, top, tta, precision)

    def _stream(
        self, files: list[ImageFile], top: int, tta: bool, precision: Precision
    ) -> Iterator[Prediction | RsfastError]:
        work = len(files) * (VIEWS if tta else 1)
        large = is_large_job(self.module, self._runtime, work)
        half = None if precision == "fp32" else precision_to_try(self._runtime, work)
        frozen = self._route(files, work, large, half or "fp32")
        forward = with_turns(frozen) if tta else frozen
        with progress("Predicting", len(files)) as advance:
            for each in self._batches(files, large):
                if isinstance(each, RsfastError):
                    yield each
                    advance(1)
                else:
                    yield from self._predictions(each.paths, forward(each.images), top)
                    advance(len(each.paths))

    def _route(self, files: list[ImageFile], work: int, large: bool, lowest: Precision) -> Frozen:
        """A large job has an engine and full batches. A small one takes any, and waits for no compiler."""
        if (large, lowest) not in self._frozen:
            runtime = replace(self._runtime, graphs=self._runtime.graphs and large)
            freeze_in = partial(freeze_for_scoring, self.module, runtime, self._batch_size, work)
            if lowest == "fp32":
                frozen = freeze_in("fp32")
            else:
                sample = self._batches(trial_sample(files), large)
                frozen = lowest_that_agrees(
                    freeze_in, lowest, (each.images for each in sample if isinstance(each, _Batch))
                )
                note(f"After a trial of {lowest} against fp32, this model runs in {frozen.precision}.")
            self._frozen[large, lowest] = frozen
        return self._frozen[large, lowest]

    def _batches(self, files: list[ImageFile], large: bool) -> Iterator[_Batch | RsfastError]:
        results = self._read(files)
        while batch := list(islice(results, self._batch_size)):
            yield from (each for each in batch if isinstance(each, RsfastError))
            if readable := [each for each in batch if not isinstance(each, RsfastError)]:
                paths, images = zip(*readable, strict=True)
                padding = images[-1:] * (self._batch_size - len(images)) * large
                raw = RawBatch.of(torch.from_numpy(np.stack(images + padding)).to(self._runtime.device))
                yield _Batch(paths, scaled(raw, self.module.card.scaling, None if large else "reference"))

    def _read(self, files: list[ImageFile]) -> Iterator[tuple[str, np.ndarray] | RsfastError]:
        card = self.module.card
        images = read_images(files, card.layout)
        for file, image in zip(files, images, strict=True):
            try:
                if isinstance(image, RsfastError):
                    raise image
                check_scaling(card.scaling, image, file.name)
            except RsfastError as error:
                yield error
            else:
                yield file.name, image

    def _predictions(self, paths: Sequence[str], logits: torch.Tensor, top: int) -> Iterator[Prediction]:
        likeliest = logits[: len(paths)].softmax(1).topk(min(top, len(self.classes)))
        for path, confidences, labels in zip(paths, *(each.tolist() for each in likeliest), strict=True):
            guesses = [
                Guess(label=self.classes[label], confidence=confidence)
                for label, confidence in zip(labels, confidences, strict=True)
            ]
            prediction = Prediction(path=path, **guesses[0])
            if top > 1:
                prediction["top"] = guesses
            yield prediction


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
