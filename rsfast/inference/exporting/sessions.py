"""Running ONNX graphs on the CPU, through ONNX Runtime."""

import os
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from onnx import ModelProto

_ONLY_FATAL = 4


class Session:
    """A graph with one input, on as many threads as PyTorch has by default. Calls may overlap."""

    def __init__(self, graph: "ModelProto", threads: int | None = None) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.log_severity_level = _ONLY_FATAL  # errors are raised as well as logged
        # Its threads wait for work by spinning: a gain within a call, but after it they would hold the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._run = onnxruntime.InferenceSession(
            graph.SerializeToString(), options, ["CPUExecutionProvider"]
        ).run
        from onnx.helper import tensor_dtype_to_np_dtype

        (given,) = graph.graph.input
        self._input, self._dtype = given.name, tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        return self.outputs(batch)[0]

    def outputs(self, batch: np.ndarray, names: list[str] | None = None) -> list[np.ndarray]:
        return self._run(names, {self._input: np.ascontiguousarray(batch, self._dtype)})


def import_onnxruntime() -> ModuleType:
    # ONNX Runtime reports its use over the network, unless this is set when it starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for Windows, and for a program that had started it already
    return onnxruntime
