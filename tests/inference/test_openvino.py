"""The engine goes on with PyTorch if OpenVINO fails, so these tests notice in the user's place."""

import copy
import math
from collections import Counter

import pytest
import torch

from rsfast.benchmarks.subjects import subject
from rsfast.inference.engine import Engine
from rsfast.inference.folding import fold_batch_norms
from rsfast.inference.openvino_engine import core, openvino_graph
from rsfast.inference.probes import random_images
from rsfast.runtime.agreement import relative_error
from rsfast.runtime.device import choose_runtime, has_bf16
from tests.small import NET

pytestmark = pytest.mark.filterwarnings("error::FutureWarning", "error::UserWarning")

# `teacher` holds b3, b0, r18 and mbv2. The small ViT has the layers of `vit`.
FAMILIES = "teacher b1 v2s r50 dn121 vgg16 googlenet hscnn test_vit swin_tiny_patch4_window7_224"


@torch.no_grad()
def error_on_openvino(model, size=None, precision="fp32"):
    size = size or model.card.size
    frozen = Engine(model, choose_runtime("cpu"), 3, size).route(math.inf, precision)
    assert frozen.describe() == {"engine": "openvino", "precision": precision}
    images = random_images(model.card, 3, size)
    exact = copy.deepcopy(model).double()(images.double())
    # Deep random networks magnify rounding, so only an error beyond twice PyTorch's own counts.
    return relative_error(frozen(images), exact) - 2 * relative_error(model(images), exact)


@pytest.mark.parametrize("name", FAMILIES.split())
def test_each_family_of_models_runs_on_openvino(name):
    side = 96 if name == "v2s" else 64  # at 64 px, even PyTorch's rounding moves its logits by 1%
    assert error_on_openvino(subject(name, side, classes=5)) < 1e-3


@pytest.mark.parametrize(("name", "size"), [(NET, None), (NET, (14, 17)), ("test_vit", (14, 17))])
def test_so_does_a_network_that_resizes_its_input(name, size):
    assert error_on_openvino(subject(name, 20, classes=5, least_side=48), size) < 1e-4


@pytest.mark.skipif(not has_bf16(torch.device("cpu")), reason="needs a CPU with bf16")
def test_bf16_is_really_used():
    assert 1e-4 < error_on_openvino(subject(NET, 48, classes=5), precision="bf16") < 0.1


def test_activations_and_padding_fuse_into_the_convolutions():
    model = subject("b1", 64, classes=5)
    image = random_images(model.card, 1)
    graph = openvino_graph(fold_batch_norms(model, image), image)
    compiled = core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).get_runtime_model()
    layers = Counter(each.get_rt_info()["layerType"].astype(str) for each in compiled.get_ops())
    gates = sum(name.endswith(".se") for name, _ in model.named_modules())
    assert not graph.is_dynamic()
    assert layers["Convolution"] == sum(isinstance(each, torch.nn.Conv2d) for each in model.modules())
    assert layers["Eltwise"] + layers["Subgraph"] <= gates + 1  # and the input's normalisation
    assert layers["Pad"] == 0
