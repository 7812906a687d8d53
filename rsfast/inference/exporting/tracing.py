"""From a PyTorch module to an ONNX graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rsfast.runtime.agreement import exportable

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18  # the oldest that PyTorch writes without converting, so the one that most runtimes read


def trace(module: nn.Module, example: Tensor, input_name: str, output_name: str) -> "ModelProto":
    """`module` for any batch size. `example` needs two images or more: a size of one is taken as fixed."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    # The older TorchScript exporter is quicker, but it is deprecated, refuses HS-CNN's pooling at most
    # sizes, and leaves same-padding to be worked out in every call.
    with quietly(), exportable(), torch.no_grad():
        program = torch.onnx.export(
            module,
            (example,),
            input_names=[input_name],
            output_names=[output_name],
            opset_version=OPSET,
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has its stack trace, with this machine's paths
    return program.model_proto


@contextmanager
def quietly() -> Iterator[None]:
    """Without the advice that the exporter and the quantiser address to their callers' authors."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
