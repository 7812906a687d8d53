"""An int8 form of a graph: which layers, with which ranges. ONNX Runtime's quantiser does the rewriting."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rsfast.inference.exporting.sessions import Session, import_onnxruntime
from rsfast.inference.exporting.tracing import quietly
from rsfast.runtime.console import progress

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

# Early layers lose the most to rounding, and being narrow they gain the least from int8.
FP32_SHARES = 0.1, 0.25, 0.5, 0.75
IMAGES_IN_RANGE = 0.9  # the odd image with huge activations must not coarsen the steps for all the others
SIGMOID_FLOOR = -6.0  # below it a sigmoid and a SiLU are nearly zero, so no steps are spent there

_DENSE = "Gemm", "MatMul"
_POOLS = "MaxPool", "AveragePool", "GlobalAveragePool"
_BETWEEN_CONVOLUTIONS = "Add", "Mul", "Sigmoid", "Relu", "Clip", "Concat", *_POOLS

Ranges = dict[str, tuple[float, float]]


def int8_candidates(graph: "ModelProto", calibration: np.ndarray) -> Iterator[tuple[float, "ModelProto"]]:
    """Ever more careful forms of `graph`, each with the share of its depth that stays in fp32."""
    graph = _with_global_pooling(graph)
    choices = {share: nodes for share in FP32_SHARES if (nodes := _int8_nodes(graph, share))}
    if choices:
        ranges = _ranges(graph, choices[min(choices)], calibration)
        for share, nodes in choices.items():
            yield share, _quantised(graph, nodes, ranges)


def _with_global_pooling(original: "ModelProto") -> "ModelProto":
    """PyTorch writes it as a mean over two axes, for which there is no int8 kernel."""
    from onnx.numpy_helper import to_array

    graph = copy.deepcopy(original)
    constants = {each.name: each for each in graph.graph.initializer}
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in graph.graph.value_info}
    for node in graph.graph.node:
        if node.op_type == "ReduceMean" and node.input[-1] in constants and ranks.get(node.output[0]) == 4:
            axes = to_array(constants[node.input[-1]]) % 4
            if ranks.get(node.input[0]) == 4 and sorted(axes) == [2, 3]:
                node.op_type = "GlobalAveragePool"
                del node.input[1:], node.attribute[:]
    return graph


def _int8_nodes(graph: "ModelProto", fp32_share: float) -> list["NodeProto"]:
    """The layers past that share of each network's depth, bar its last, and what joins its convolutions."""
    nodes = list(graph.graph.node)
    constants = {each.name for each in graph.graph.initializer}
    layers = {node.name for node in nodes if node.op_type in ("Conv", *_DENSE) and node.input[1] in constants}
    before = _longest_paths([(node.name, node.input, node.output) for node in nodes], layers)
    after = _longest_paths([(node.name, node.output, node.input) for node in reversed(nodes)], layers)
    chosen, int8_tensors = [], set[str]()
    for node in nodes:
        if node.name in layers:
            depth = before[node.name] + after[node.name]
            in_int8 = after[node.name] > 0 and before[node.name] >= fp32_share * depth
        else:
            has_own_operand = node.op_type != "Clip" and not constants.isdisjoint(node.input)
            follows_int8 = not int8_tensors.isdisjoint(node.input)
            in_int8 = node.op_type in _BETWEEN_CONVOLUTIONS and follows_int8 and not has_own_operand
        if in_int8:
            chosen.append(node)
            # A dense layer gives fp32: the sums between a transformer's layers do not survive rounding.
            if node.op_type not in _DENSE:
                int8_tensors.update(node.output)
    return chosen


def _longest_paths(
    steps: Sequence[tuple[str, Sequence[str], Sequence[str]]], layers: set[str]
) -> dict[str, int]:
    """For each step (name, tensors read, tensors written), the most `layers` on any way to it."""
    to_tensor: dict[str, int] = defaultdict(int)
    to_step = {}
    for name, reads, writes in steps:
        to_step[name] = max((to_tensor[tensor] for tensor in reads), default=0)
        for tensor in writes:
            to_tensor[tensor] = max(to_tensor[tensor], to_step[name] + (name in layers))
    return to_step


def _ranges(graph: "ModelProto", nodes: Sequence["NodeProto"], images: np.ndarray) -> Ranges:
    """The values that each tensor around `nodes` has to hold."""
    constants = {each.name for each in graph.graph.initializer}
    names = sorted({name for node in nodes for name in (*node.input, *node.output) if name} - constants)
    tapped = copy.deepcopy(graph)
    for name in names:
        tapped.graph.output.add(name=name)
    session, extremes = Session(tapped), []
    with progress("Calibrating", len(images)) as advance:
        for image in images:
            extremes.append([(each.min(), each.max()) for each in session.outputs(image[None], names)])
            advance(1)
    lowest, highest = np.transpose(extremes)
    lows, highs = np.quantile(lowest, 1 - IMAGES_IN_RANGE, 1), np.quantile(highest, IMAGES_IN_RANGE, 1)
    gated = {node.input[0] for node in nodes if node.op_type == "Sigmoid"}
    return {
        name: (max(low, SIGMOID_FLOOR) if name in gated else low, max(high, 0))
        for name, low, high in zip(names, lows, highs, strict=True)
    }


def _quantised(graph: "ModelProto", nodes: Sequence["NodeProto"], ranges: Ranges) -> "ModelProto":
    import_onnxruntime()
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType, TensorsData

    bounds = {name: tuple(np.array(end, np.float32) for end in ends) for name, ends in ranges.items()}
    with quietly():
        quantiser = QDQQuantizer(
            copy.deepcopy(graph),
            per_channel=True,
            reduce_range=True,  # on x86 without VNNI, sums of full 8-bit weights overflow unnoticed
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            # TensorRT takes only signed values whose zero is 0, and a bias in float.
            extra_options={
                "OpTypesToExcludeOutputQuantization": _DENSE,
                "ActivationSymmetric": True,
                "QuantizeBias": False,
            },
        )
        quantised = quantiser.quantize_model()
    quantiser.model.topological_sort()  # it adds its nodes at the end, which other runtimes refuse
    return quantised
