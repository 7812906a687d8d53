"""Frozen models on a CPU, through OpenVINO."""

import sys
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rsfast.runtime.agreement import exportable
from rsfast.runtime.device import Precision

# Each core works on its own few images, so that activations stay in its cache.
PIXELS_PER_REQUEST = 256 * 256


class OpenVinoEngine:
    def __init__(self, model: nn.Module, example: Tensor, precision: Precision, batch_size: int) -> None:
        openvino = import_openvino()
        height, width = example.shape[2:]
        threads = torch.get_num_threads()
        self._chunk = max(1, min(batch_size // threads, PIXELS_PER_REQUEST // (height * width)))
        example_nhwc = example[:1].permute(0, 2, 3, 1).repeat(self._chunk, 1, 1, 1)
        graph = openvino_graph(_ChannelsLastInput(model).eval(), example_nhwc)
        settings = {
            "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": min(threads, batch_size // self._chunk),
            "ENABLE_CPU_PINNING": False,  # the cores are shared with PyTorch and the decoders
        }
        self._requests = openvino.AsyncInferQueue(core().compile_model(graph, "CPU", settings))
        self._requests.set_callback(_collect)

    def __call__(self, images: Tensor) -> Tensor:
        logits: dict[int, Tensor] = {}
        for index, chunk in enumerate(images.permute(0, 2, 3, 1).split(self._chunk)):
            if missing := self._chunk - len(chunk):
                chunk = torch.cat([chunk, chunk[:1].expand(missing, -1, -1, -1)])
            self._requests.start_async(chunk.contiguous().numpy(), (logits, index))
        self._requests.wait_all()
        return torch.cat([logits[index] for index in sorted(logits)])[: len(images)]


@torch.no_grad()
def openvino_graph(module: nn.Module, example: Tensor) -> Any:
    """`module` for `example`'s shape alone. Unless told, OpenVINO leaves every size open."""
    with exportable():
        program = torch.export.export(module, (example,))
    return import_openvino().convert_model(program, input=list(example.shape))


class _ChannelsLastInput(nn.Module):
    """Lets OpenVINO read a channels_last batch as it lies in memory."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images_nhwc: Tensor) -> Tensor:
        return self.model(images_nhwc.permute(0, 3, 1, 2))


def _collect(request: Any, destination: tuple[dict[int, Tensor], int]) -> None:
    logits, index = destination
    logits[index] = torch.from_numpy(request.get_output_tensor().data.copy())


@cache
def core() -> Any:
    """Only one: each swaps the signal stack, and after two end out of turn any signal is a crash."""
    return import_openvino().Core()


def import_openvino() -> ModuleType:
    # OpenVINO reports its use over the network from the moment of import, unless this module is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino
