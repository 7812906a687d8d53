"""The one way out: teachers, scoring, `predict`, `map` and the benchmarks run frozen models here."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from rsfast.augment.augmenter import scaled
from rsfast.inference.folding import fold_batch_norms
from rsfast.inference.openvino_engine import OpenVinoEngine
from rsfast.inference.precision import passes_trial, precision_to_try
from rsfast.inference.probes import random_images
from rsfast.kernels.raw_batch import RawBatch
from rsfast.models.classifier import Classifier
from rsfast.runtime.agreement import same_logits
from rsfast.runtime.console import note
from rsfast.runtime.device import DTYPES, Precision, Runtime
from rsfast.runtime.graphs import CudaGraph, free_unused_graphs
from rsfast.runtime.memory import frozen_pixels, memory_errors_explained

# Less work does not repay preparing a faster route. On a GPU, the preparing has a budget as well.
PIXELS_WORTH_AN_ENGINE = {"cpu": 200 * 256**2, "gpu": 20_000 * 256**2}
PIXELS_PER_BATCH = {"cpu": 16 * 256**2, "gpu": 128 * 256**2}
MOST_IMAGES_PER_BATCH = 2**14  # the chain's kernels put images on a CUDA grid axis, which ends at 65,535
BATCHES_WORTH_A_GRAPH = 8
TTA_VIEWS = 8

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Route:
    """A prepared form of a model. It takes any number of images in 0..1, and gives fp32 logits."""

    forward: Forward
    engine: str
    precision: Precision
    batch_size: int
    full_batches_only: bool = False

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        with memory_errors_explained():
            return torch.cat([self._batch(each) for each in images.split(self.batch_size)])

    def describe(self) -> dict[str, str]:
        return {"engine": self.engine, "precision": self.precision}

    def _batch(self, images: Tensor) -> Tensor:
        count = len(images)
        if self.full_batches_only and count < self.batch_size:
            images = torch.cat([images, images[:1].expand(self.batch_size - count, -1, -1, -1)])
        return self.forward(images.contiguous(memory_format=torch.channels_last))[:count]


class Engine:
    """Chooses the fastest route that a job repays, and keeps it for later jobs. The model is left as it is.

    `batch_size` and `size` are for a caller whose batches are given, such as a teacher.
    """

    def __init__(
        self, model: Classifier, runtime: Runtime, batch_size: int = 0, size: tuple[int, int] | None = None
    ) -> None:
        self.model, self.runtime, self._size = model, runtime, size or model.card.size
        # Of one image at its largest: a network may enlarge its input.
        self._pixels = max(
            map(math.prod, (model.card.size, *(each.architecture.size for each in model.networks)))
        )
        usual = min(MOST_IMAGES_PER_BATCH, PIXELS_PER_BATCH[runtime.kind] // self._pixels)
        self.usual_batch_size = batch_size or max(1, usual)  # whatever memory is free
        self.batch_size = max(1, min(self.usual_batch_size, frozen_pixels(runtime.memory) // self._pixels))
        self.routes: dict[tuple[bool, bool, Precision], Route] = {}
        self._passed: dict[bool, Precision] = {}

    def is_large_job(self, images: float) -> bool:
        return images * self._pixels >= PIXELS_WORTH_AN_ENGINE[self.runtime.kind]

    def route(self, images: float, precision: Precision = "fp32", tta: bool = False) -> Route:
        """For a job of `images` images. With `tta`, logits are averaged over flips and quarter turns."""
        views = images * (TTA_VIEWS if tta else 1)
        graphed = self.runtime.graphs and views >= BATCHES_WORTH_A_GRAPH * self.batch_size
        if (key := (self.is_large_job(views), graphed, precision)) not in self.routes:
            route = self._prepare(views, precision)
            self.routes[key] = _as_graph(route) if graphed else route
        route = self.routes[key]
        return replace(route, forward=partial(_averaged, route), full_batches_only=False) if tta else route

    def lowest_precision(self, images: float, samples: Iterable[Tensor]) -> Precision:
        """Half precision if the job repays a trial on `samples`, which are real batches, and it passes."""
        if not (half := precision_to_try(self.runtime, images)):
            return "fp32"
        if (large := self.is_large_job(images)) not in self._passed:
            quick, exact = self.route(images, half), self.route(images)
            self._passed[large] = half if passes_trial(quick, exact, samples) else "fp32"
        return self._passed[large]

    def batch_of(self, pixels_nhwc: np.ndarray, images: float) -> Tensor:
        """Fitted pixels as a route takes them. A small job waits for no kernel to compile."""
        raw = RawBatch.of(torch.from_numpy(pixels_nhwc).to(self.runtime.device))
        return scaled(raw, self.model.card.scaling, None if self.is_large_job(images) else "reference")

    def _prepare(self, images: float, precision: Precision) -> Route:
        model, runtime, large = self.model, self.runtime, self.is_large_job(images)
        if runtime.kind == "gpu":
            free_unused_graphs()
        example = random_images(model.card, 2, self._size).to(next(model.parameters()).device)
        folded = fold_batch_norms(model, example).requires_grad_(False).to(runtime.device)
        if (
            large
            and runtime.kind == "cpu"
            and (forward := _openvino(folded, example, precision, self.batch_size))
        ):
            return Route(forward, "openvino", precision, self.batch_size)
        dtype = DTYPES[precision]
        folded.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if large and runtime.compile:
            from rsfast.kernels.gpu.engines import fastest_on_gpu  # it needs Triton

            batch = random_images(model.card, self.batch_size, self._size)
            forward, name, _ = fastest_on_gpu(folded, batch, images / self.batch_size)
            return Route(forward, name, precision, self.batch_size, full_batches_only=True)
        return Route(lambda batch: folded(batch.to(dtype)), "pytorch", precision, self.batch_size)


def _openvino(folded: nn.Module, example: Tensor, precision: Precision, batch_size: int) -> Forward | None:
    if not find_spec("openvino"):
        return None
    try:
        engine = OpenVinoEngine(folded, example, precision, batch_size)
        if precision != "fp32" or same_logits(engine(example), folded(example)):
            return engine
        note("OpenVINO gives other logits for this model, so PyTorch runs it.")
    except Exception as error:  # its front ends raise classes that share no base but this one
        note(f"OpenVINO cannot convert this model ({type(error).__name__}), so PyTorch runs it.")
    return None


def _as_graph(route: Route) -> Route:
    graph = CudaGraph(route.forward, "The model")

    def forward(batch: Tensor) -> Tensor:
        return graph(batch.detach()).clone()  # a fresh view, so that the graph never adopts a caller's tensor

    return replace(route, forward=forward, engine=f"{route.engine}+graph", full_batches_only=True)


def _averaged(route: Route, images: Tensor) -> Tensor:
    """Imagery from above has no up and no left. An image that is not square has four views, not eight."""
    views = [images, images.flip(2), images.flip(3), images.flip(2, 3)]
    if images.shape[2] == images.shape[3]:
        views += [view.transpose(2, 3) for view in views]
    return torch.stack([route(view) for view in views]).mean(0)
