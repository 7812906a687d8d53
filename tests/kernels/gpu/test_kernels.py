"""Every kernel against its reference in fp32, on a GPU or in Triton's interpreter."""

import copy
import math

import pytest
import torch

pytest.importorskip("triton")

from rsfast.kernels.gpu.depthwise import PatchTile
from rsfast.kernels.gpu.health import check_kernels
from rsfast.kernels.gpu.pointwise import ProductTile
from rsfast.runtime.agreement import MOST_ERROR, relative_error
from tests.augment.test_kernels import GUARD, SENTINEL
from tests.kernels.gpu.making import depthwise, gate, pointwise

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and device.type == "cpu":
        pytest.skip("the interpreter's bf16 arithmetic is wrong")
    return request.param


@pytest.fixture
def moved(device, dtype):
    """Tensors land between NaNs, which spoil any result that reads past their ends."""

    def move(original):
        if not torch.is_tensor(original):
            return original and copy.deepcopy(original).to(device, dtype)
        padded = torch.nn.functional.pad(original.flatten(), (GUARD, GUARD), value=math.nan)
        return padded.to(device, dtype)[GUARD:-GUARD].view(original.shape)

    return move


@pytest.fixture
def sentinels(monkeypatch, dtype):
    """Surround what the kernels allocate, since nothing else would notice a store past its end."""
    guarded, unguarded = [], torch.Tensor.new_empty

    def new_empty(like, *shape, **options):
        if len(shape) < 2:  # the interpreter's own calls
            return unguarded(like, *shape, **options)
        guarded.append(like.new_full((math.prod(shape) + 2 * GUARD,), SENTINEL, **options))
        return guarded[-1][GUARD:-GUARD].view(shape).fill_(math.nan)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    yield
    assert guarded
    assert all((each[:GUARD] == SENTINEL).all() and (each[-GUARD:] == SENTINEL).all() for each in guarded)


def agree(found, expected, dtype):
    return relative_error(found.cpu(), expected) < TOLERANCES[dtype]


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize(
    ("size", "channels", "kernel", "stride", "same", "activation", "tile", "narrow"),
    [
        ((4, 4), 24, 3, 1, False, "silu", PatchTile(2, 2, 2, 3), None),  # whole patches, in two programs
        ((5, 7), 5, 3, 1, False, "relu6", PatchTile(3, 4, 1, 1), None),
        ((6, 9), 8, 3, 2, True, "none", PatchTile(2, 2, 8, 1), None),
        ((6, 6), 3, 3, 2, False, "relu6", PatchTile(2, 2, 1, 3), None),
        ((3, 5), 6, 5, 1, False, "silu", PatchTile(2, 2, 2, 3), None),
        ((7, 6), 12, 5, 2, True, "silu", PatchTile(2, 2, 4, 1), None),
        ((1, 1), 1, 5, 2, False, "relu", PatchTile(16, 4, 1, 3), None),
        ((6, 5), 20, 3, 2, True, "silu", PatchTile(2, 2, 16, 2), 24),
        ((7, 9), 7, 3, 1, False, "relu6", PatchTile(1, 2, 16, 2), 3),  # more patches than a program takes
        ((3, 4), 32, 3, 2, False, "none", PatchTile(8, 1, 16, 2), 16),
    ],
)
def test_depthwise(moved, dtype, size, channels, kernel, stride, same, activation, tile, narrow):
    layer = depthwise(channels, kernel, stride, same, activation)
    expand, source = (
        narrow and pointwise(narrow, channels, activation),
        torch.randn(2, *size, narrow or channels),
    )
    out, sums = moved(layer)(moved(source), tile, True, moved(expand))
    expected, expected_sums = layer.reference(source, expand)
    assert out.dtype == dtype
    assert agree(out, expected, dtype)
    assert agree(sums.sum(1, keepdim=True), expected_sums, dtype)


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize(
    ("size", "inputs", "outputs", "activation", "gated", "skip"),
    [
        ((3, 3), 24, 40, "silu", False, False),
        ((4, 8), 40, 16, "none", True, True),  # each tile lies in one image
        ((3, 5), 19, 7, "relu6", True, True),
        ((1, 1), 1, 1, "sigmoid", True, False),
    ],
)
def test_pointwise(moved, dtype, size, inputs, outputs, activation, gated, skip):
    layer, source = pointwise(inputs, outputs, activation), torch.randn(2, *size, inputs)
    factors = torch.rand(2, 1, 1, inputs) if gated else None
    residual = torch.randn(2, *size, outputs) if skip else None
    out = moved(layer)(moved(source), ProductTile(16, 16, 16), moved(factors), moved(residual))
    assert agree(out, layer.reference(source, factors, residual), dtype)


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize(("parts", "channels", "squeezed"), [(1, 136, 20), (70, 35, 3)])
def test_gate(moved, device, dtype, parts, channels, squeezed):
    layer, sums = gate(channels, squeezed), torch.randn(2, parts, channels) / parts**0.5
    assert agree(moved(layer)(sums.to(device), 2), layer.reference(sums, 2), dtype)


def test_tf32_rounds_to_nearest(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    layer, source = pointwise(16, 16, "none"), torch.rand(1, 8, 8, 16)
    layer.weight.abs_()
    layer.bias.zero_()
    expected = layer.reference(source)
    errors = layer.to(device)(source.to(device), layer.tiles()[0]).cpu() / expected - 1
    assert 1e-5 < errors.abs().max() < 1e-3
    assert errors.mean().abs() < 1e-4  # cutting the bits off would give seven times this bound


def test_the_doctors_check_covers_every_kernel(device):
    errors = check_kernels(device)
    kernels = {"depthwise", "depthwise sums", "expanding depthwise", "gate", "pointwise"}
    assert {name.partition(",")[0] for name in errors} == kernels
    assert all(error < MOST_ERROR for error in errors.values())


@pytest.mark.gpu
def test_offsets_pass_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    source = torch.randn(2**31 // (64 * 64 * 32) + 1, 64, 64, 32, device="cuda", dtype=torch.float16)
    layer, product = depthwise(32, 3, 1).to(source), pointwise(32, 32).to(source)
    last = layer(source, layer.tiles()[0], False)[0][-1:].clone()
    assert torch.equal(last, layer(source[-1:], layer.tiles()[0], False)[0])
    assert torch.equal(product(source, product.tiles()[0])[-1:], product(source[-1:], product.tiles()[0]))
