"""ONNX Runtime and OpenVINO on the stock model, each set up for its best speed on a CPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsfast.inference.engine import Forward
from rsfast.inference.exporting.sessions import Session
from rsfast.inference.exporting.tracing import trace
from rsfast.inference.openvino_engine import PIXELS_PER_REQUEST, core, import_openvino, openvino_graph
from rsfast.models.classifier import Classifier
from rsfast.runtime.device import Precision


def engine_peers(model: Classifier, batch: Tensor, precision: Precision) -> dict[str, Callable[[], Forward]]:
    """For each that is installed and has `precision`, what prepares it for any number of such images."""
    peers: dict[str, Callable[[], Forward]] = {}
    if precision == "fp32" and find_spec("onnxruntime"):  # it has no bf16 convolution for x86
        peers["onnxruntime"] = partial(_onnxruntime, model, batch)
    if find_spec("openvino"):
        peers["openvino"] = partial(_openvino, model, batch, precision)
    return peers


def _onnxruntime(model: Classifier, batch: Tensor) -> Forward:
    """Each core runs its own few images, which stay in its cache. A lone request gets all the cores."""
    graph = trace(model, torch.zeros(2, *batch.shape[1:]), "images", "logits")
    threads = torch.get_num_threads()
    on_all_cores = Session(graph)
    on_one_core = Session(graph, threads=1) if threads > 1 else on_all_cores
    cores = ThreadPoolExecutor(threads)
    per_request = max(1, min(len(batch) // threads, PIXELS_PER_REQUEST // batch[0, 0].numel()))

    def forward(images: Tensor) -> Tensor:
        requests = [each.numpy() for each in images.split(per_request)]
        if len(requests) == 1:
            return torch.from_numpy(on_all_cores(requests[0]))
        return torch.from_numpy(np.concatenate(list(cores.map(on_one_core, requests))))

    return forward


def _openvino(model: Classifier, batch: Tensor, precision: Precision) -> Forward:
    """The THROUGHPUT hint with a queue of one-image requests, and the LATENCY hint for a lone image."""
    openvino = import_openvino()
    layouts = openvino.preprocess.PrePostProcessor(openvino_graph(model, batch[:1].contiguous()))
    layouts.input().tensor().set_layout(openvino.Layout("NHWC"))
    layouts.input().model().set_layout(openvino.Layout("NCHW"))
    graph = layouts.build()

    def queue_for(hint: str) -> Any:
        settings = {
            "PERFORMANCE_HINT": hint,
            "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # the cores are shared with the other contenders
        }
        queue = openvino.AsyncInferQueue(core().compile_model(graph, "CPU", settings))
        queue.set_callback(lambda request, row: np.copyto(row, request.get_output_tensor().data[0]))
        return queue

    for_many, for_one = queue_for("THROUGHPUT"), queue_for("LATENCY")

    def forward(images: Tensor) -> Tensor:
        queue = for_many if len(images) > 1 else for_one
        logits = torch.empty(len(images), len(model.card.classes))
        for image_hwc, row in zip(images.permute(0, 2, 3, 1).numpy(), logits.numpy(), strict=True):
            queue.start_async(image_hwc[None], row, share_inputs=True)
        queue.wait_all()
        return logits

    return forward
