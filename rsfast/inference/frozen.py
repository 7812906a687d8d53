"""The one route for models that no longer learn: teachers, evaluation, prediction and benchmarks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from rsfast.inference.folding import fold_batch_norms
from rsfast.inference.openvino_engine import OpenVinoEngine
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Classifier
from rsfast.runtime.agreement import same_logits
from rsfast.runtime.console import note
from rsfast.runtime.device import DTYPES, Precision, Runtime
from rsfast.runtime.graphs import Replayed, free_unused_graphs
from rsfast.runtime.memory import frozen_pixels, memory_errors_explained

# Less work does not repay preparing an engine. A GPU's preparing has a budget as well.
PIXELS_WORTH_AN_ENGINE = {"cpu": 200 * 256**2, "gpu": 20_000 * 256**2}
PIXELS_PER_BATCH = {"cpu": 16 * 256**2, "gpu": 128 * 256**2}
MOST_IMAGES_PER_BATCH = 2**14  # the chain's kernels put images on a CUDA grid axis, which ends at 65,535

BatchShape = tuple[int, int, int]  # images, height, width


@dataclass(frozen=True)
class Frozen:
    """Batches of images in 0..1, all of one size, to fp32 logits."""

    forward: Callable[[Tensor], Tensor]
    engine: str
    precision: Precision

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        with memory_errors_explained():
            return self.forward(images.contiguous(memory_format=torch.channels_last))

    def route(self) -> dict[str, str]:
        return {"engine": self.engine, "precision": self.precision}


def freeze(
    model: Classifier, runtime: Runtime, shape: BatchShape, images: float, precision: Precision = "fp32"
) -> Frozen:
    """The fastest form of `model` for a job of `images` images. The model itself is left as it is."""
    if runtime.graphs:
        free_unused_graphs()
    example = random_images(model.card, 2, shape[1:]).to(next(model.parameters()).device)
    folded = fold_batch_norms(model, example).requires_grad_(False).to(runtime.device)
    worth_an_engine = is_large_job(model, runtime, images)
    if worth_an_engine and runtime.device.type == "cpu" and find_spec("openvino"):
        try:
            engine = OpenVinoEngine(folded, example, precision, batch_size=shape[0])
            if precision != "fp32" or same_logits(engine(example), folded(example)):
                return Frozen(engine, "openvino", precision)
            note("OpenVINO gives other logits for this model, so PyTorch runs it.")
        except Exception as error:  # its front ends raise classes that share no base but this one
            note(f"OpenVINO cannot convert this model ({type(error).__name__}), so PyTorch runs it.")

    dtype = DTYPES[precision]
    folded.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    chunk = _fitting(model, runtime, shape[0])  # a teacher's batch is as large as its student's
    forward, name = lambda images: folded(images.to(dtype)), "pytorch"
    if worth_an_engine and runtime.compile:
        from rsfast.kernels.gpu.engines import fastest_on_gpu

        forward, name, _ = fastest_on_gpu(folded, random_images(model.card, chunk, shape[1:]), images / chunk)
    return Frozen(forward if chunk == shape[0] else _in_chunks(forward, chunk), name, precision)


def freeze_for_scoring(
    model: Classifier, runtime: Runtime, batch_size: int, images: float, precision: Precision = "fp32"
) -> Frozen:
    """With a CUDA graph of its own. A teacher's is made elsewhere, with the augmentation inside it."""
    frozen = freeze(model, runtime, (batch_size, *model.card.size), images, precision)
    if not runtime.graphs:
        return frozen
    graph = Replayed(frozen.forward, "The model")
    # A fresh view each time, so that the graph never adopts a caller's tensor as its own input.
    return Frozen(lambda batch: graph(batch.detach()).clone(), f"{frozen.engine}+graph", precision)


def is_large_job(model: Classifier, runtime: Runtime, images: float) -> bool:
    return images * _pixels(model) >= PIXELS_WORTH_AN_ENGINE[runtime.kind]


def batch_size_for(model: Classifier, runtime: Runtime, images: int) -> int:
    usual = PIXELS_PER_BATCH[runtime.kind] // _pixels(model)
    return _fitting(model, runtime, max(1, min(images, MOST_IMAGES_PER_BATCH, usual)))


def _fitting(model: Classifier, runtime: Runtime, images: int) -> int:
    """As many of `images` as the device has room for at once."""
    if math.isinf(runtime.memory):
        return images
    return max(1, min(images, frozen_pixels(runtime.memory) // _pixels(model)))


def _in_chunks(forward: Callable[[Tensor], Tensor], size: int) -> Callable[[Tensor], Tensor]:
    return lambda images: torch.cat([forward(chunk) for chunk in images.split(size)])


def _pixels(model: Classifier) -> int:
    """Of one image at its largest: a network may enlarge its input."""
    return max(map(math.prod, (model.card.size, *(each.architecture.size for each in model.networks))))
