import math
import subprocess
import sys

import pytest
import torch
from torch import nn

from rsfast.benchmarks.subjects import subject
from rsfast.inference.engine import Engine
from rsfast.inference.folding import fold_batch_norms
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Classifier
from rsfast.runtime.device import Runtime, choose_runtime
from tests.small import NET, OTHER_NET


def batch_norms(model):
    return sum(isinstance(each, nn.BatchNorm2d) for each in model.modules())


def error(found, expected):
    return (found.cpu() - expected).abs().max() / expected.abs().max()


@pytest.mark.parametrize("name", ["b1", "mbv2", "r18", "googlenet"])
def test_folding_removes_every_batch_norm_and_keeps_the_logits(name):
    model = subject(name, 64, classes=5)
    folded, images = fold_batch_norms(model, random_images(model.card, 2)), random_images(model.card, 3)
    assert batch_norms(model) > batch_norms(folded) == 0
    assert error(folded(images), model(images)) < 1e-3


def test_a_convolution_with_a_second_reader_is_left_alone():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
            self.norm.running_var.fill_(9)

        def forward(self, images):
            features = self.convolution(images)
            return self.norm(features) + features

    model, images = Branching().eval(), torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(fold_batch_norms(model, images)(images), model(images))


@pytest.mark.parametrize(
    ("names", "mix"), [([NET, OTHER_NET], "logits"), (["hscnn", "test_vit"], "probabilities")]
)
def test_openvino_gives_pytorchs_logits_for_any_batch(names, mix):
    members = [subject(name, 48, classes=5) for name in names]
    model = Classifier(members[0].card, [each.networks[0] for each in members], [0.3, 0.7], mix).eval()
    engine = Engine(model, choose_runtime("cpu"), 7).route(math.inf)
    assert engine.engine == "openvino"
    for count in 7, 1, 20:
        images = random_images(model.card, count)
        assert error(engine(images), model(images)) < 1e-4
    assert sys.modules["openvino_telemetry"] is None


def test_ctrl_c_still_works_after_engines_are_dropped():
    program = """
import gc, signal, torch
from rsfast.inference.openvino_engine import OpenVinoEngine
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
model, example = torch.nn.Conv2d(3, 2, 1), torch.rand(1, 3, 4, 4)
first, second = (OpenVinoEngine(model, example, "fp32", 1) for _ in range(2))
del first
gc.collect()
del second
gc.collect()
signal.raise_signal(signal.SIGINT)
"""
    assert (
        "KeyboardInterrupt"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


def test_a_batch_of_tiny_images_fits_a_cuda_grid():
    assert Engine(subject(NET, 8, classes=5), Runtime(torch.device("cuda"))).batch_size <= 65_535


@pytest.mark.gpu
@pytest.mark.parametrize("images", [32, math.inf])
def test_replayed_inference_keeps_each_batchs_own_logits(images, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, runtime = subject(NET, 64, classes=5), choose_runtime("cuda")
    engine = Engine(model, runtime, 4).route(images)
    batches = random_images(model.card, 32).split(4)
    found = torch.cat([engine(batch.to(runtime.device)) for batch in batches])
    assert error(found, model(torch.cat(batches))) < 0.01
