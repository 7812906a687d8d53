"""Commands on a trained model: `load_model`, `evaluate` and `predict`."""

from pathlib import Path
from typing import Any

from rsfast.api.arguments import Data
from rsfast.data.dataset import open_dataset
from rsfast.inference.evaluation import evaluate_unseen
from rsfast.inference.prediction_table import check_table, written_to
from rsfast.inference.predictor import Paths, Prediction, Predictor, StrPath, gathered
from rsfast.models.model_file import read_model
from rsfast.runtime.device import Precision, choose_runtime
from rsfast.runtime.process import tuned_for_batches


def load_model(model: StrPath, device: str | None = None) -> Predictor:
    """Open a model file, or the one in a run folder."""
    return Predictor(read_model(Path(model)), choose_runtime(device))


def predict(
    model: StrPath,
    paths: Paths,
    top: int = 1,
    *,
    out: StrPath | None = None,
    tta: bool = False,
    precision: Precision = "fp32",
    device: str | None = None,
) -> list[Prediction]:
    """One prediction for each image in `paths` (files, folders or archives). `out` names a CSV file."""
    if out:
        check_table(Path(out))
    results = load_model(model, device).stream(paths, top, tta=tta, precision=precision)
    return gathered(written_to(Path(out), results) if out else results)


@tuned_for_batches()
def evaluate(
    model: StrPath, data: Data = None, *, tta: bool = False, loader: str = "native", device: str | None = None
) -> dict[str, Any]:
    """Score a model on the images of `data` that it has not seen; by default, of its own dataset."""
    classifier, runtime = read_model(Path(model)), choose_runtime(device)
    dataset = open_dataset(classifier.card.dataset if data is None else data)
    evaluation = evaluate_unseen(classifier, dataset, loader, runtime, tta, as_own=data is None)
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
        "pixel_metres": card.pixel_metres,
        "dataset": card.dataset,
        "protocol": card.protocol,
        "seen": len(card.seen),
        "version": classifier.lineage.name if classifier.lineage else None,
    }
