"""Whether ONNX Runtime, given the exported graph, computes what the source model does."""

from typing import TYPE_CHECKING, TypedDict

import numpy as np
import torch

from rsfast.augment.augmenter import scaled
from rsfast.data.dataset import Dataset
from rsfast.inference.exporting.samples import at_most, made_up_pixels, pixels_of
from rsfast.inference.exporting.sessions import Session
from rsfast.kernels.raw_batch import RawBatch
from rsfast.models.classifier import Classifier
from rsfast.runtime.agreement import relative_error
from rsfast.runtime.errors import RsfastError

if TYPE_CHECKING:
    from onnx import ModelProto

BATCH_SIZES = 1, 2, 5
MOST_DIFFERENCE = 1e-3  # relative; both sides compute in fp32 on the CPU

_REMEDY = "Nothing was written. Upgrade torch, onnxscript and onnxruntime, or export another architecture."


class Check(TypedDict):
    made_up_images: int
    real_images: int
    batch_sizes: tuple[int, ...]
    difference: float


def check_graph(graph: "ModelProto", model: Classifier, data: Dataset | None) -> Check:
    """Raise unless the two agree at each batch size, on made-up images and on some of `data`."""
    count = sum(BATCH_SIZES)
    samples = [made_up_pixels(model.card, count)]
    if data is not None:
        samples.append(pixels_of(data, np.resize(at_most(count, np.arange(len(data))), count)))
    batch_ends = np.cumsum(BATCH_SIZES)[:-1]
    try:
        session = Session(graph)
        found = [np.concatenate([session(batch) for batch in np.split(each, batch_ends)]) for each in samples]
    except Exception as error:  # ONNX Runtime's classes share no base but this one
        raise RsfastError(f"ONNX Runtime cannot run the exported model ({error}). {_REMEDY}") from error
    difference = max(_difference(*each, model) for each in zip(found, samples, strict=True))
    if difference > MOST_DIFFERENCE:
        raise RsfastError(
            f"The exported model disagrees with its source: logits differ by {difference:.2%}, "
            f"where rounding explains {MOST_DIFFERENCE:.1%}. {_REMEDY}"
        )
    return Check(
        made_up_images=count,
        real_images=0 if data is None else count,
        batch_sizes=BATCH_SIZES,
        difference=difference,
    )


@torch.no_grad()
def _difference(logits: np.ndarray, pixels: np.ndarray, model: Classifier) -> float:
    expected = model(scaled(RawBatch.of(torch.from_numpy(pixels)), model.card.scaling))
    return relative_error(torch.from_numpy(logits), expected) if logits.shape == expected.shape else np.inf
