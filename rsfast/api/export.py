"""`export`: a trained model as one checked ONNX file."""

from pathlib import Path
from typing import Any

from rsfast.api.arguments import Data
from rsfast.data.dataset import Dataset, open_dataset
from rsfast.inference.exporting.checking import check_graph
from rsfast.inference.exporting.graph import INPUT, build_graph, describe, input_type
from rsfast.inference.exporting.int8 import to_int8
from rsfast.inference.predictor import StrPath
from rsfast.models.classifier import Card
from rsfast.models.model_file import read_model
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic, check_output


def export(
    model: StrPath, out: StrPath, *, int8: bool = False, data: Data = None, max_loss: float = 0.01
) -> dict[str, Any]:
    """Write `model` to `out`, unless the file would disagree with it. `data` is by default its own dataset.

    `int8` calibrates on the model's training images, and may cost `max_loss` of overall accuracy.
    """
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise RsfastError(f"--out takes the name of an .onnx file, not {out}.")
    if not 0 <= max_loss < 1:
        raise RsfastError(
            f"--max-loss is a fraction, such as 0.02 for two points of accuracy, not {max_loss:g}."
        )
    check_output(path, rb"(?s)\A..\x12\x06rsfast")  # the producer's name follows the IR version
    classifier = read_model(Path(model))
    card, precision = classifier.card, "int8" if int8 else "fp32"
    dataset = _images_for(card, data, needed=int8)
    with atomic(path) as scratch:
        note("Converting to ONNX.")
        graph = build_graph(classifier)
        findings: dict[str, Any] = {"check": check_graph(graph, classifier, dataset)}
        if int8:
            assert dataset is not None
            graph, findings["comparison"] = to_int8(graph, card, dataset, max_loss, as_own=data is None)
        describe(graph, classifier, precision)
        size = scratch.write_bytes(graph.SerializeToString())
    return {
        "path": path,
        "bytes": size,
        "precision": precision,
        "input": {"name": INPUT, "shape": card.shape, "dtype": input_type(card), "bands": card.bands},
        "classes": card.classes,
        **findings,
    }


def _images_for(card: Card, data: Data, needed: bool) -> Dataset | None:
    try:
        dataset = open_dataset(card.dataset if data is None else data)
        card.check_input(dataset)
    except RsfastError as error:
        if data is not None:
            raise
        if needed:
            raise RsfastError(f"--int8 calibrates on the model's training images. {error}") from error
        note(f"The model's dataset '{card.dataset}' is not at hand, so the check uses only made-up images.")
        return None
    return dataset
