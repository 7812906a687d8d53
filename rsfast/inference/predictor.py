"""Labels for image files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import torch

from rsfast.augment.augmenter import scaled
from rsfast.data.images import ImageFile, find_images, read_images
from rsfast.data.raw import RawBatch
from rsfast.data.scaling import check_scaling
from rsfast.inference.frozen import Frozen, batch_size_for, is_large_job
from rsfast.inference.precision import Scoring
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import progress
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
        self._frozen: dict[tuple[bool, Scoring], Frozen] = {}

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
        files = find_images(list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)))
        return self._stream(files, top, Scoring(precision, tta))

    def _stream(
        self, files: list[ImageFile], top: int, scoring: Scoring
    ) -> Iterator[Prediction | RsfastError]:
        model, runtime = self.module, self._runtime
        batch_size = batch_size_for(model, runtime, len(files))
        # A large job has an engine and full batches. A small one takes any batch, and waits for no compiler.
        large = is_large_job(model, runtime, len(files) * scoring.views)
        if (large, scoring) not in self._frozen:
            graphs = runtime.graphs and large
            self._frozen[large, scoring] = scoring.freeze(
                model, replace(runtime, graphs=graphs), batch_size, len(files)
            )
        frozen, results = self._frozen[large, scoring], self._read(files)
        with progress("Predicting", len(files)) as advance:
            while batch := list(islice(results, batch_size)):
                yield from (each for each in batch if isinstance(each, RsfastError))
                if readable := [each for each in batch if not isinstance(each, RsfastError)]:
                    names, images = zip(*readable, strict=True)
                    padding = images[-1:] * (batch_size - len(images)) * large
                    raw = RawBatch.of(torch.from_numpy(np.stack(images + padding)).to(runtime.device))
                    inputs = scaled(raw, model.card.scaling, None if large else "reference")
                    yield from self._predictions(names, frozen(inputs), top)
                advance(len(batch))

    def _read(self, files: list[ImageFile]) -> Iterator[tuple[str, np.ndarray] | RsfastError]:
        card = self.module.card
        images = read_images(files, card.size, card.bands, card.dtype, card.source_bands)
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
