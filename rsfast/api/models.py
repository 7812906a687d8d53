"""Commands on a trained model: `load_model`, `evaluate` and `predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rsfast.api.training import Data
from rsfast.data.dataset import open_dataset
from rsfast.data.loaders import open_loader
from rsfast.inference.evaluation import evaluate_unseen
from rsfast.inference.prediction_table import write_predictions
from rsfast.inference.predictor import Prediction, Predictor, StrPath, UnreadableImagesError
from rsfast.models.model_file import read_model
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.errors import RsfastError


def load_model(model: StrPath, device: str | None = None) -> Predictor:
    """Open a model file, or the one in a run folder."""
    return Predictor(read_model(Path(model)), choose_runtime(device))


def predict(
    model: StrPath,
    paths: StrPath | Sequence[StrPath],
    top: int = 1,
    *,
    out: StrPath | None = None,
    device: str | None = None,
) -> list[Prediction]:
    """One prediction for each image in `paths` (files, folders or archives). `out` names a CSV file."""
    if out and Path(out).suffix.lower() != ".csv":
        raise RsfastError(f"--out takes the name of a .csv file, not {out}.")
    predictions: list[Prediction] = []
    try:
        predictions = load_model(model, device).predict(paths, top)
    except UnreadableImagesError as error:
        predictions = error.predictions
        raise
    finally:
        if out and predictions:
            write_predictions(Path(out), predictions)
    return predictions


def evaluate(
    model: StrPath, data: Data = None, *, loader: str = "native", device: str | None = None
) -> dict[str, Any]:
    """Score a model on the images of `data` that it has not seen; by default, of its own dataset."""
    classifier, runtime = read_model(Path(model)), choose_runtime(device)
    dataset = open_dataset(classifier.card.dataset if data is None else data)
    evaluation = evaluate_unseen(classifier, dataset, open_loader(dataset, loader, runtime.device), runtime)
    return {"protocol": classifier.card.protocol, **evaluation}


def describe_model(model: StrPath) -> dict[str, Any]:
    classifier = read_model(Path(model))
    card = classifier.card
    return {
        "networks": [network.architecture.name for network in classifier.networks],
        "weights": classifier.weights,
        "parameters": sum(parameter.numel() for parameter in classifier.parameters()),
        "classes": card.classes,
        "shape": card.shape,
        "bands": card.bands,
        "dtype": card.dtype,
        "scaling": vars(card.scaling),
        "dataset": card.dataset,
        "protocol": card.protocol,
        "seen": len(card.seen),
        "version": classifier.lineage.name if classifier.lineage else None,
    }
