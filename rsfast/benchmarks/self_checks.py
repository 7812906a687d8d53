"""How far each fast path is from its plain PyTorch reference on this machine, as a relative error."""

import math
from dataclasses import replace

import torch

from rsfast.augment.augmenter import Augmenter
from rsfast.augment.chain import CHAINS
from rsfast.augment.parameters import draw
from rsfast.benchmarks.subjects import subject
from rsfast.imagery.bands import RGB
from rsfast.imagery.units import Scaling
from rsfast.inference.engine import Engine
from rsfast.inference.probes import random_images
from rsfast.kernels.cpu.swap import with_cpu_kernels
from rsfast.kernels.raw_batch import RawBatch
from rsfast.runtime.agreement import fp32_precision, relative_error
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.graphs import EAGER_CALLS
from rsfast.training.step import precision_for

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


def of_cpu_training(runtime: Runtime) -> float:
    """Of a block's gradient, in the precision that training takes here."""
    network = subject(MODEL, SIDE).networks[0]
    block, gradients = network.get_submodule("body.blocks.2.1").train(), []
    inputs, pull = torch.randn(2, IMAGES, 40, 9, 7, generator=torch.Generator().manual_seed(0))
    for module, precision in (with_cpu_kernels(block), precision_for(network, runtime)), (block, "fp32"):
        with replace(runtime, precision=precision).autocast():
            gradients.append(torch.autograd.grad(module(inputs.requires_grad_()), inputs, pull)[0] - pull)
    return relative_error(*gradients)


@torch.no_grad()
def of_frozen(runtime: Runtime) -> float:
    """On a GPU, replayed as a graph if the runtime has those."""
    model = subject(MODEL, SIDE)
    frozen = Engine(model, replace(runtime, compile=False), IMAGES).route(math.inf)
    if runtime.device.type == "cpu" and frozen.engine != "openvino":
        raise RsfastError("OpenVINO did not give PyTorch's logits, so PyTorch runs frozen models.")
    images = random_images(model.card, IMAGES)
    with fp32_precision("ieee"):
        for _ in range(EAGER_CALLS + 1):
            frozen(images.flip(0).to(runtime.device))
        return relative_error(frozen(images.to(runtime.device)).cpu(), model(images))


def of_compiler(runtime: Runtime) -> float:
    values = torch.linspace(-4, 4, 999, device=runtime.device)
    return relative_error(
        torch.compile(lambda each: each * each.sigmoid())(values), values * values.sigmoid()
    )


def of_fused_kernels(runtime: Runtime) -> float:
    from rsfast.kernels.gpu.health import check_kernels

    return max(check_kernels(runtime.device).values())
