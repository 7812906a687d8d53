"""Running ONNX graphs on the CPU, through ONNX Runtime."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from onnx import ModelProto

Session = Callable[[np.ndarray], np.ndarray]  # a graph's one input to its first output

_ONLY_FATAL = 4


def open_session(graph: "ModelProto", threads: int | None = None) -> Session:
    """By default with as many threads as PyTorch has. Several threads may call it at once."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = _ONLY_FATAL  # errors are raised as well as logged
    # Its threads wait for work by spinning: a gain within a call, but after it they would hold the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    name = graph.graph.input[0].name
    return lambda batch: session.run(None, {name: np.ascontiguousarray(batch)})[0]


def import_onnxruntime() -> ModuleType:
    # ONNX Runtime reports its use over the network, unless this is set when it starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for Windows, and for a program that had started it already
    return onnxruntime
