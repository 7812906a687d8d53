"""A classifier as an ONNX graph from raw pixels to logits, and what the file says about itself."""

import json
from importlib import metadata
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rsfast.imagery.units import Scaling
from rsfast.inference.exporting.tracing import trace
from rsfast.inference.folding import fold_batch_norms
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Card, Classifier
from rsfast.runtime.errors import RsfastError

if TYPE_CHECKING:
    from onnx import ModelProto

INPUT, OUTPUT = "pixels", "logits"
MOST_BYTES = 2**31  # of a protobuf message


class FromRawPixels(nn.Module):
    """What `scaled` does, in operations that ONNX has."""

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        low, high = torch.tensor([scaling.low, scaling.high], dtype=torch.float64)
        self.low = nn.Buffer(low.float().view(-1, 1, 1))
        self.gain = nn.Buffer((1 / (high - low)).float().view(-1, 1, 1))

    def forward(self, pixels_nhwc: Tensor) -> Tensor:
        # Bands first at once: ONNX Runtime is slow to broadcast along a short last axis.
        images = (pixels_nhwc.float().permute(0, 3, 1, 2).contiguous() - self.low) * self.gain
        if pixels_nhwc.is_floating_point():
            images = images.where(~images.isnan(), 0)
        return images.clamp(0, 1)


def input_type(card: Card) -> str:
    """TensorRT takes no 16-bit integers, and float32 holds each of them exactly."""
    return "uint8" if card.dtype == "uint8" else "float32"


def build_graph(model: Classifier) -> "ModelProto":
    card = model.card
    if sum(each.nbytes for each in model.state_dict().values()) >= MOST_BYTES:
        raise RsfastError(
            "The model is larger than the 2 GB that one ONNX file holds. "
            "Export a student of it instead: `rsfast distill` makes one."
        )
    whole = nn.Sequential(FromRawPixels(card.scaling), fold_batch_norms(model, random_images(card, 2)))
    example = torch.zeros(2, *card.shape, dtype=getattr(torch, input_type(card)))
    try:
        return trace(whole.eval(), example, INPUT, OUTPUT)
    except torch.onnx.OnnxExporterError as error:
        names = ", ".join(network.architecture.name for network in model.networks)
        raise RsfastError(
            f"PyTorch cannot write {names} as ONNX ({type(error.__cause__ or error).__name__}). "
            "Export a student with another architecture instead: `rsfast distill` makes one."
        ) from error


def describe(graph: "ModelProto", model: Classifier, precision: str) -> None:
    """Write the metadata, each value as JSON. The dataset is left out, because its name may be a path."""
    card = model.card
    facts = {
        "classes": card.classes,
        "bands": card.bands,
        "size": card.size,
        "dtype": input_type(card),
        "scaling": vars(card.scaling),
        "pixel_metres": card.pixel_metres,
        "nodata": card.nodata,
        "units": card.units._asdict() if card.units and card.units.scale else None,
        "networks": [network.architecture.name for network in model.networks],
        "precision": precision,
    }
    from onnx.helper import find_min_ir_version_for

    graph.ir_version = find_min_ir_version_for(graph.opset_import, ignore_unknown=True)  # for older runtimes
    graph.producer_name, graph.producer_version = "rsfast", metadata.version("rsfast")
    del graph.metadata_props[:]  # the quantiser leaves a mark of its own
    for key, value in facts.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
