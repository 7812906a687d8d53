"""Labels for image files."""

import os
from collections.abc import Iterator, Sequence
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
from rsfast.inference.frozen import Frozen, batch_size_for, freeze_for_scoring, is_large_job
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import progress
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError

StrPath = str | os.PathLike[str]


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
        self._frozen: dict[bool, Frozen] = {}

    def predict(self, paths: StrPath | Sequence[StrPath], top: int = 1) -> list[Prediction]:
        """One prediction for each image in `paths`, which are files, folders or archives."""
        if top < 1:
            raise RsfastError(f"--top must be 1 or more, not {top}.")
        files = find_images(
            [Path(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        )
        batch_size = batch_size_for(self.module, self._runtime, len(files))
        frozen, fixed_batch = self._route(batch_size, len(files))
        errors: list[RsfastError] = []
        predictions: list[Prediction] = []
        readable = self._read(files, errors)
        with progress("Predicting", len(files)) as advance:
            while batch := list(islice(readable, batch_size)):
                names, images = zip(*batch, strict=True)
                padding = images[-1:] * (batch_size - len(images)) if fixed_batch else ()
                padded = torch.from_numpy(np.stack(images + padding))
                inputs = scaled(RawBatch.of(padded.to(self._runtime.device)), self.module.card.scaling)
                probabilities = frozen(inputs).softmax(1).cpu()
                predictions += [self._prediction(name, probabilities[i], top) for i, name in enumerate(names)]
                advance(len(batch))
        if errors:
            raise UnreadableImagesError(errors, predictions)
        return predictions

    def _route(self, batch_size: int, images: int) -> tuple[Frozen, bool]:
        """One form for small jobs, which takes any batch, and one for large jobs, with full batches."""
        model, runtime = self.module, self._runtime
        large = is_large_job(model, runtime, images)
        if large not in self._frozen:
            self._frozen[large] = freeze_for_scoring(
                model, replace(runtime, graphs=runtime.graphs and large), batch_size, images
            )
        return self._frozen[large], large

    def _read(self, files: list[ImageFile], errors: list[RsfastError]) -> Iterator[tuple[str, np.ndarray]]:
        card = self.module.card
        images = read_images(files, card.size, card.bands, card.dtype, card.source_bands)
        for file, image in zip(files, images, strict=True):
            try:
                if isinstance(image, RsfastError):
                    raise image
                check_scaling(card.scaling, image, file.name)
            except RsfastError as error:
                errors.append(error)
            else:
                yield file.name, image

    def _prediction(self, path: str, probabilities: torch.Tensor, top: int) -> Prediction:
        confidences, labels = probabilities.topk(min(top, len(self.classes)))
        guesses = [
            Guess(label=self.classes[label], confidence=confidence)
            for label, confidence in zip(labels.tolist(), confidences.tolist(), strict=True)
        ]
        prediction = Prediction(path=path, **guesses[0])
        if top > 1:
            prediction["top"] = guesses
        return prediction
