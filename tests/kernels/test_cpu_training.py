import copy
import sys
from unittest.mock import Mock

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from llvmlite.binding import get_host_cpu_features
from timm.layers import BatchNormAct2d, Conv2dSame
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import nn

import rsfast
from rsfast.benchmarks.subjects import subject
from rsfast.kernels.cpu.batch_norm import BatchNormAct
from rsfast.kernels.cpu.depthwise import Depthwise
from rsfast.kernels.cpu.swap import _in_fp32, obstacle, with_cpu_kernels
from rsfast.kernels.cpu.vectors import LANES
from tests.small import NET, QUICK

# Not by `obstacle()`: if a release of PyTorch turned the kernels off, their tests would only skip.
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not get_host_cpu_features().get("avx2"), reason="needs Linux and AVX2"
)


def assert_trains_alike(layer, inputs, tolerance=2e-5):
    """Outputs, gradients and statistics against stock PyTorch in float64."""
    exact = copy.deepcopy(layer).double().train()
    results = []
    for module, owner, x in (with_cpu_kernels(layer), layer, inputs), (exact, exact, inputs.double()):
        x = x.clone().requires_grad_()
        y = module(x)
        y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype))
        results.append([y, x.grad, *(each.grad for each in owner.parameters()), *owner.buffers()])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() <= tolerance * max(1, expected.abs().max())


def random_images(*shape):
    torch.manual_seed(0)
    return torch.randn(shape).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
@pytest.mark.parametrize("shape", [(3, 32, 1, 1), (3, 40, 7, 5), (5, 71, 13, 11)])
def test_batch_norm_matches_stock(activation, shape):
    inputs = random_images(*shape) * 2 + 5
    norm = BatchNormAct2d(shape[1], act_layer=activation, inplace=False)
    nn.init.normal_(norm.weight, std=4)
    nn.init.normal_(norm.bias)
    assert "forward" in vars(with_cpu_kernels(norm))
    assert_trains_alike(norm, inputs)


def test_a_large_mean_does_not_swamp_the_variance():
    assert_trains_alike(nn.BatchNorm2d(32), random_images(8, 32, 16, 16) + 1000, tolerance=1e-4)


def test_nor_does_an_outlier_in_the_corner():
    inputs = random_images(4, 32, 64, 64)
    inputs[0, :, 0, 0] = 100
    assert_trains_alike(nn.BatchNorm2d(32), inputs, tolerance=1e-4)


def test_nan_is_passed_on():
    inputs = random_images(2, 32, 2, 2)
    inputs[1, 3, 0, 0] = torch.nan
    assert with_cpu_kernels(BatchNormAct2d(32, act_layer=nn.ReLU6))(inputs)[:, 3].isnan().all()


@given(
    kind=st.sampled_from([nn.Conv2d, Conv2dSame]),
    images=st.integers(1, 11),
    channels=st.integers(32, 80),
    size=st.tuples(st.integers(1, 12), st.integers(1, 80)),
    taps=st.tuples(st.sampled_from([1, 3, 5]), st.sampled_from([2, 3, 5, 7])),
    stride=st.integers(1, 3),
    bias=st.booleans(),
)
def test_depthwise_matches_stock(kind, images, channels, size, taps, stride, bias):
    inputs = random_images(images, channels, *size)
    padding = taps[0] // 2, taps[1] // 2
    convolution = kind(channels, channels, taps, stride, padding, groups=channels, bias=bias)
    assert "forward" in vars(with_cpu_kernels(convolution))
    assert_trains_alike(convolution, inputs)


def gated_block(kind=InvertedResidual):
    torch.manual_seed(0)
    return kind(40, 40, dw_kernel_size=5, act_layer=nn.SiLU, se_layer=SqueezeExcite)


@pytest.mark.parametrize("kind", [InvertedResidual, DepthwiseSeparableConv])
@pytest.mark.parametrize("threads", [1, 3])
def test_squeeze_excite_joins_its_batch_norm(kind, threads):
    block, inputs, usual = gated_block(kind), random_images(2, 40, 9, 7).contiguous(), torch.get_num_threads()
    assert with_cpu_kernels(block).se(inputs) is inputs
    torch.set_num_threads(threads)  # more than there are images, too
    try:
        assert_trains_alike(block, inputs, tolerance=1e-4)
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize("gate", [nn.Sigmoid, nn.Hardsigmoid])
def test_a_gate_that_is_shut_or_nearly_so_has_the_stock_gradient(gate):
    block = gated_block()
    block.se.gate = gate()
    block.se.conv_expand.bias.data[:4] = torch.tensor([-200, -88, -20, -2.5])
    assert_trains_alike(block, random_images(2, 40, 9, 7), tolerance=1e-4)


def test_bf16_strays_from_fp32_no_further_than_stock_bf16_does():
    inputs = random_images(8, 40, 9, 7)

    def results(swap, bf16):
        block = gated_block()
        with torch.autocast("cpu", enabled=bf16):
            outputs = swap(block)(inputs)
        outputs.backward(random_images(*outputs.shape).flip(0))
        return [
            outputs,
            block.conv_dw.weight.grad,
            block.conv_pw.weight.grad,
            block.se.conv_expand.weight.grad,
        ]

    exact, stock, ours = results(copy.copy, False), results(copy.copy, True), results(with_cpu_kernels, True)
    for expected, theirs, found in zip(exact, stock, ours, strict=True):
        assert 0 < (found - expected).norm() < 1.2 * (theirs - expected).norm()


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet", "test_convnext"])
def test_whole_networks_match_stock(name):
    inputs = random_images(4, 3, 64, 64)
    assert_trains_alike(timm.create_model(name, num_classes=5), inputs, tolerance=1e-3)


@pytest.mark.parametrize("name", ["b0", "b1", "mbv2", "r18"])
def test_every_wide_enough_layer_of_the_usual_models_gets_its_kernel(name):
    def has_a_kernel(layer):
        if isinstance(layer, nn.BatchNorm2d):
            return layer.num_features >= LANES
        if isinstance(layer, SqueezeExcite):
            return layer.conv_reduce.in_channels >= LANES
        return isinstance(layer, nn.Conv2d) and layer.groups >= LANES

    twin = with_cpu_kernels(subject(name, 32, classes=5).networks[0])
    forwards = [vars(layer).get("forward") for layer in twin.modules() if has_a_kernel(layer)]
    assert forwards
    assert all(each and getattr(each, "func", None) is not _in_fp32 for each in forwards)


def test_training_takes_the_kernels(data, monkeypatch):
    assert obstacle() is None
    for kernel in BatchNormAct, Depthwise:
        monkeypatch.setattr(kernel, "apply", Mock(wraps=kernel.apply))
    rsfast.train(model=NET, **QUICK)
    assert BatchNormAct.apply.called
    assert Depthwise.apply.called
