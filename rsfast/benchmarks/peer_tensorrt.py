"""TensorRT on the stock model: an engine built for one batch shape, and replayed as a CUDA graph."""

import copy
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rsfast.inference.exporting.tracing import trace
from rsfast.models.classifier import Classifier
from rsfast.runtime.device import DTYPES, Precision
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.graphs import CudaGraph

PRECISIONS: tuple[Precision, ...] = "fp32", "fp16"  # ONNX has no bf16 convolution at our operator set


def tensorrt_forward(model: Classifier, precision: Precision, batch_size: int) -> Callable[[Tensor], Tensor]:
    dtype, shape = DTYPES[precision], (batch_size, len(model.card.bands), *model.card.size)
    graph = trace(copy.deepcopy(model).to(dtype), torch.zeros(2, *shape[1:], dtype=dtype), "images", "logits")
    context = _built(graph.SerializeToString(), shape)

    def forward(images: Tensor) -> Tensor:
        given = images.to(dtype).contiguous()
        logits = images.new_empty(batch_size, len(model.card.classes), dtype=torch.float32)
        context.set_tensor_address("images", given.data_ptr())
        context.set_tensor_address("logits", logits.data_ptr())
        context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        return logits

    return CudaGraph(forward, "TensorRT")


def _built(graph: bytes, shape: tuple[int, ...]) -> Any:
    tensorrt = import_module("tensorrt")
    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse(graph):
        raise RsfastError(f"TensorRT cannot read this model: {parser.get_error(0)}")
    network.get_input(0).shape = shape
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        raise RsfastError("TensorRT cannot build an engine for this model.")
    return tensorrt.Runtime(logger).deserialize_cuda_engine(plan).create_execution_context()
