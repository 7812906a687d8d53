"""How far each fast path is from its plain PyTorch reference on this machine, as a relative error."""

import copy
import math
from dataclasses import replace

import torch

from rsfast.augment.augmenter import Augmenter
from rsfast.augment.chain import CHAINS
from rsfast.augment.parameters import draw
from rsfast.benchmarks.subjects import subject
from rsfast.data.decoding import RGB
from rsfast.data.raw import RawBatch
from rsfast.data.scaling import Scaling
from rsfast.inference.agreement import relative_error
from rsfast.inference.frozen import freeze_for_scoring
from rsfast.inference.probes import random_images
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError
from rsfast.training.cpu.swap import with_cpu_kernels

MODEL, SIDE, IMAGES = "tf_efficientnet_b0", 64, 16


def of_chain(runtime: Runtime) -> float:
    chain, shape, device = replace(CHAINS["uniform"], crop=0.75), (SIDE, SIDE, 3), runtime.device
    pixels = torch.randint(
        256, (IMAGES, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    table = torch.from_numpy(draw(chain, (0,), 1, IMAGES, shape))[0].to(device)
    found, expected = (
        Augmenter(chain, shape, RGB, Scaling.eight_bit(3), device, route)(
            RawBatch.of(pixels.to(device)), table
        )
        for route in (None, "reference")
    )
    return relative_error(found, expected)


def of_cpu_training() -> float:
    """Of a whole network's gradient."""
    model = subject(MODEL, SIDE, classes=IMAGES).train()
    stock, images = copy.deepcopy(model.networks[0]), random_images(model.card, IMAGES)
    gradients = []
    for network in with_cpu_kernels(model.networks[0]), stock:
        loss = torch.nn.functional.cross_entropy(network(images), torch.arange(IMAGES))
        gradients.append(
            torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(network.parameters()))])
        )
    return relative_error(*gradients)


@torch.no_grad()
def of_frozen(runtime: Runtime) -> float:
    model = subject(MODEL, SIDE)
    frozen = freeze_for_scoring(model, replace(runtime, compile=False), IMAGES, math.inf)
    if runtime.device.type == "cpu" and frozen.engine != "openvino":
        raise RsfastError("OpenVINO did not give PyTorch's logits, so PyTorch runs frozen models.")
    images = random_images(model.card, IMAGES)
    return relative_error(frozen(images.to(runtime.device)).cpu(), model(images))


def of_fused_kernels(runtime: Runtime) -> float:
    from rsfast.inference.fused import check_kernels

    return max(check_kernels(runtime.device).values())
