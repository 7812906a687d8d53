"""Every fast route against the reference. `test_triton.py` runs this file again in Triton's interpreter."""

import math
import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rsfast.augment import augmenter
from rsfast.augment.augmenter import Augmenter, scaled
from rsfast.augment.chain import CHAINS, UNITS, Chain
from rsfast.augment.parameters import draw
from rsfast.imagery.bands import RGB
from rsfast.imagery.units import Scaling
from rsfast.kernels import columns
from rsfast.kernels.raw_batch import RawBatch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
GUARD, SENTINEL = 4096, -7.0

EVERYTHING = Chain(**dict.fromkeys(UNITS, 1), brightness=0.6, contrast=0.6, saturation=0.6, hue=0.5)
MIXED = replace(EVERYTHING, **dict.fromkeys(UNITS, 0.5), gate="uniform", per_image=True)
RANGES = {
    torch.uint8: (0, 256),
    torch.uint16: (20_000, 65_536),
    torch.int16: (-3000, 9000),
    torch.float32: (-2, 300),
}


@pytest.fixture(scope="module", params=[CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            patch.setattr(augmenter, "fastest_route", lambda _: "triton")
        yield request.param


@pytest.fixture(autouse=True)
def sentinels(monkeypatch):
    """Surround what the Triton route allocates, since nothing else would notice a store past its end."""
    guarded, unguarded = [], torch.Tensor.new_empty

    def new_empty(like, *shape, **options):
        if options:  # the interpreter's own calls
            return unguarded(like, *shape, **options)
        guarded.append(like.new_full((math.prod(shape) + 2 * GUARD,), SENTINEL))
        return guarded[-1][GUARD:-GUARD].view(shape).fill_(math.nan)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    yield
    assert all((each[:GUARD] == SENTINEL).all() and (each[-GUARD:] == SENTINEL).all() for each in guarded)


def stored(count, shape, dtype=torch.uint8):
    """Images at odd places in a larger buffer, last one first, and a scaling that clips some values."""
    generator, (least, most), size = torch.Generator().manual_seed(0), RANGES[dtype], math.prod(shape)
    buffer = torch.randint(least, most, (count * (size + 3),), generator=generator).to(dtype)
    if dtype.is_floating_point:
        buffer[::11], buffer[5::97], buffer[7::101] = math.nan, math.inf, -math.inf
    span = most - least
    # Odd bands use the middle of 0..1 only, which gives auto-contrast work to do.
    margins = [span * (-0.3 if band % 2 else 0.01 * band) for band in range(shape[2])]
    scaling = Scaling(tuple(least + each for each in margins), tuple(most - each for each in margins))
    return RawBatch(buffer, torch.arange(count).flip(0) * (size + 3) + 3, shape), scaling


def moved(raw, device):
    return RawBatch(raw.buffer.to(device), raw.offsets.to(device), raw.shape)


def table_for(chain, raw, seed=0):
    return torch.from_numpy(draw(chain, (seed,), 1, len(raw.offsets), raw.shape)[0])


def assert_matches_reference(device, chain, raw, scaling, bands=None, table=None, tolerance=2e-5):
    bands = bands or (RGB if raw.shape[2] == 3 else tuple(map(str, range(raw.shape[2]))))
    table = table_for(chain, raw) if table is None else table
    fast = Augmenter(chain, raw.shape, bands, scaling, device)
    images = fast(moved(raw, device), table.to(device))
    expected = Augmenter(chain, raw.shape, bands, scaling, CPU, "reference")(raw, table)
    assert fast.route == ("triton" if INTERPRETED or device == CUDA else "numba")
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert 0 <= images.min() <= images.max() <= 1
    torch.testing.assert_close(images.cpu(), expected, atol=tolerance, rtol=0)
    return images.cpu()


@pytest.mark.parametrize("unit", [*UNITS, "crop"])
def test_each_unit_alone(device, unit):
    chain = replace(EVERYTHING, **dict.fromkeys(UNITS, 0) | {unit: 1})
    raw, scaling = stored(3, (13, 15, 3))
    images = assert_matches_reference(device, chain, raw, scaling)
    assert (images - scaled(raw, scaling)).abs().max() > 0.05


@pytest.mark.parametrize("crop", [0, 0.7])
def test_all_units_together_over_several_tiles(device, crop):
    assert_matches_reference(device, replace(EVERYTHING, grayscale=0, crop=crop), *stored(2, (35, 47, 3)))


def test_gates_in_combination(device):
    assert_matches_reference(device, MIXED, *stored(16 if INTERPRETED else 512, (9, 14, 3)))


@pytest.mark.parametrize("dtype", RANGES, ids=str)
def test_stored_types(device, dtype):
    assert_matches_reference(device, MIXED, *stored(3, (11, 8, 3), dtype))
    assert_matches_reference(device, replace(MIXED, crop=0.8), *stored(2, (11, 8, 2), dtype))


@pytest.mark.parametrize("bands", [1, 2, 3, 4, 5, 8, 13])
def test_any_bands_that_are_not_rgb(device, bands):
    chain, names = replace(EVERYTHING, crop=0.9 * (bands % 2)), tuple(map(str, range(bands)))
    assert_matches_reference(device, chain, *stored(2, (7, 10, bands), torch.uint16), names)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 9), (9, 1)], ids=str)
def test_a_batch_of_one_image_smaller_than_the_blur(device, size):
    assert_matches_reference(device, EVERYTHING, *stored(1, (*size, 3)))


@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(1, 9),
    st.sampled_from([0, 0.3, 1]),
    st.integers(0, 99),
)
@pytest.mark.skipif(INTERPRETED, reason="too slow in the interpreter")
def test_any_shape_on_a_cpu(height, width, bands, crop, seed):
    chain, (raw, scaling) = replace(MIXED, crop=crop), stored(8, (height, width, bands))
    assert_matches_reference(CPU, chain, raw, scaling, table=table_for(chain, raw, seed), tolerance=1e-4)


@pytest.mark.skipif(INTERPRETED, reason="too slow in the interpreter")
@pytest.mark.parametrize("crop", [0, 176 / 256])
def test_the_papers_size(device, crop):
    # A float32 coordinate near 256 is good to 3e-5 of a pixel, and these neighbours differ by up to 1.
    assert_matches_reference(device, replace(MIXED, crop=crop), *stored(8, (256, 256, 3)), tolerance=2e-4)


def test_a_mean_over_more_values_than_one_round_of_programs_reads(device):
    raw, scaling = stored(1, (64, 96, 3))
    raw.buffer[-2000:] = 255
    assert_matches_reference(device, replace(CHAINS["none"], jitter=1, contrast=1), raw, scaling)


def test_auto_contrast_leaves_a_flat_image_alone(device):
    raw = RawBatch.of(torch.full((2, 9, 9, 3), 51, dtype=torch.uint8))
    chain = replace(CHAINS["none"], auto_contrast=1, blur=1, crop=0.8)
    images = assert_matches_reference(device, chain, raw, Scaling.eight_bit(3))
    torch.testing.assert_close(images, torch.full_like(images, 0.2))


@pytest.mark.parametrize("dtype", RANGES, ids=str)
def test_scaled_is_exactly_what_closed_gates_give(device, dtype):
    raw, scaling = stored(2, (19, 21, 3), dtype)
    images = scaled(moved(raw, device), scaling)
    low, high = torch.tensor(scaling.low), torch.tensor(scaling.high)
    expected = ((raw.gather().float() - low) / (high - low)).clamp(0, 1).nan_to_num(0).permute(0, 3, 1, 2)
    torch.testing.assert_close(images.cpu(), expected, atol=1e-6, rtol=0)
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(
        images.cpu(), assert_matches_reference(device, CHAINS["none"], raw, scaling, tolerance=0)
    )


def test_offsets_past_two_to_the_31(device):
    raw, scaling = stored(2, (6, 5, 3))
    far = torch.empty(2**31 + len(raw.buffer), dtype=torch.uint8, device=device)  # untouched pages are free
    far[2**31 :] = raw.buffer
    distant, near = RawBatch(far, raw.offsets.to(device) + 2**31, raw.shape), moved(raw, device)
    assert torch.equal(scaled(distant, scaling), scaled(near, scaling))
    for chain in (EVERYTHING, replace(EVERYTHING, crop=1)):
        augment, table = Augmenter(chain, raw.shape, RGB, scaling, device), table_for(chain, raw).to(device)
        assert torch.equal(augment(distant, table), augment(near, table))


def test_a_batch_is_safe_to_keep(device):
    raw, scaling = stored(2, (6, 5, 3))
    augment, raw = Augmenter(MIXED, raw.shape, RGB, scaling, device), moved(raw, device)
    first = augment(raw, table_for(MIXED, raw, seed=0).to(device))
    copy = first.clone()
    assert not torch.equal(augment(raw, table_for(MIXED, raw, seed=1).to(device)), copy)
    assert torch.equal(first, copy)


def test_a_table_drawn_for_larger_images_stays_in_bounds(device):
    chain, (raw, scaling) = replace(EVERYTHING, crop=1), stored(3, (6, 5, 3))
    table = table_for(chain, raw._replace(shape=(4000, 4000, 3)))
    table[:, columns.BOX_TOP] = table[:, columns.BOX_LEFT] = 0
    images = Augmenter(chain, raw.shape, RGB, scaling, device)(moved(raw, device), table.to(device))
    assert 0 <= images.min() <= images.max() <= 1


def test_arguments_that_do_not_fit_are_refused():
    raw, scaling = stored(2, (6, 5, 3))
    augment, table = Augmenter(MIXED, raw.shape, RGB, scaling, CPU), table_for(MIXED, raw)
    with pytest.raises(ValueError, match="shape"):
        augment(raw._replace(shape=(5, 6, 3)), table)
    with pytest.raises(ValueError, match="row for each of 2"):
        augment(raw, table[:1])
    with pytest.raises(ValueError, match="fit"):
        Augmenter(MIXED, raw.shape, RGB, Scaling.eight_bit(4), CPU)
    with pytest.raises(ValueError, match="fit"):
        scaled(raw, Scaling.eight_bit(4))
