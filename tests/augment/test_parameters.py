from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from rsfast.augment.chain import CHAINS, UNITS, Chain
from rsfast.augment.parameters import draw, mixed_targets
from rsfast.kernels import chain as reference
from rsfast.kernels import columns
from rsfast.models.tasks import SingleLabel

SHAPE = (200, 300, 3)
UNIFORM = CHAINS["uniform"]


def fired(table, unit):
    column = {
        "jitter": columns.HUE,
        "horizontal_flip": columns.HORIZONTAL_FLIP,
        "vertical_flip": columns.VERTICAL_FLIP,
        "rotation": columns.SIN,
        "grayscale": columns.GRAYSCALE,
        "auto_contrast": columns.AUTO_CONTRAST,
        "blur": columns.BLUR_SIGMA,
        "cutmix": columns.BOX_BOTTOM,
    }[unit]
    return table[..., column] != 0


def test_the_table_is_a_function_of_its_key():
    tables = [draw(UNIFORM, key, 3, 4, SHAPE) for key in [(1, 0), (1, 0), (1,), (0, 1), (1, 0, 0)]]
    assert (tables[0].shape, tables[0].dtype) == ((3, 4, columns.COUNT), np.float32)
    assert np.array_equal(tables[0], tables[1])
    assert len({table.tobytes() for table in tables}) == 4


@pytest.mark.parametrize(("gate", "rare"), [("uniform", 0.3), ("gaussian", 0.02275)])
def test_gates_fire_at_their_rates_and_independently(gate, rare):
    table = draw(Chain(gate=gate), (0,), 40_000, 1, SHAPE)
    fires = np.stack([fired(table, unit).ravel() for unit in UNITS])
    assert fires.mean(1) == pytest.approx([0.5, 0.5, 0.5, 0.5, rare, rare, 0.5, 0.5], rel=0.08)
    assert np.corrcoef(fires) == pytest.approx(np.eye(len(UNITS)), abs=0.02)


@pytest.mark.parametrize("gate", ["uniform", "gaussian"])
@pytest.mark.parametrize("threshold", [0, 1])
def test_thresholds_at_the_ends_are_exact(gate, threshold):
    chain = Chain(**dict.fromkeys(UNITS, threshold), gate=gate)
    assert {chain.probability(unit) for unit in UNITS} == {threshold}


def test_a_batch_shares_its_gates_but_not_its_magnitudes():
    shared, separate = (draw(Chain(per_image=each), (0,), 50, 16, SHAPE) for each in (False, True))
    blurred = fired(shared, "blur")
    assert (blurred == blurred[:, :1]).all()
    assert shared[blurred[:, 0], :, columns.BLUR_SIGMA].std(1).min() > 0.1
    assert fired(separate, "blur").std(1).min() > 0


def test_changing_one_unit_leaves_the_other_draws_alone():
    before = draw(UNIFORM, (0,), 5, 8, SHAPE)
    after = draw(replace(UNIFORM, rotation=0), (0,), 5, 8, SHAPE)
    assert np.flatnonzero((before != after).any((0, 1))).tolist() == [columns.COS, columns.SIN]


def test_magnitudes_fill_their_ranges():
    chain = Chain(jitter=1, rotation=1, blur=1, brightness=0.1, contrast=0.3, saturation=0.4, degrees=30)
    table = draw(chain, (0,), 100, 100, SHAPE).reshape(-1, columns.COUNT)
    ranges = {
        columns.BRIGHTNESS: (0.9, 1.1),
        columns.CONTRAST: (0.7, 1.3),
        columns.SATURATION: (0.6, 1.4),
        columns.HUE: (-0.05, 0.05),
        columns.SIN: (-0.5, 0.5),
        columns.BLUR_SIGMA: (0.1, 2),
    }
    for column, ends in ranges.items():
        assert (table[:, column].min(), table[:, column].max()) == pytest.approx(ends, abs=2e-3)


def test_crops_and_boxes_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    table = draw(Chain(crop=1, cutmix=1), (0,), 1, 20_000, SHAPE)[0]
    image = [torch.empty(1, 3, *SHAPE[:2])]
    crop, cutmix = v2.RandomResizedCrop(1), v2.CutMix()
    crops = np.array([[*crop.make_params(image).values()] for _ in range(2000)])
    shares = np.array([1 - cutmix.make_params(image)["lam_adjusted"] for _ in range(2000)])
    ours = table[:, columns.CROP_TOP : columns.CROP_WIDTH + 1]
    for statistic in (np.mean, np.std):
        assert statistic(ours, 0) == pytest.approx(statistic(crops, 0), rel=0.07)
        assert statistic(table[:, columns.BOX_SHARE]) == pytest.approx(statistic(shares), rel=0.05)


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0.1, 1), st.integers(0, 99))
def test_crops_lie_inside_the_image(height, width, crop, seed):
    table = draw(Chain(crop=crop), (seed,), 1, 64, (height, width, 3))[0]
    top, left, tall, wide = table[:, columns.CROP_TOP : columns.CROP_WIDTH + 1].T
    assert ((top >= 0) & (tall >= 1) & (top + tall <= height)).all()
    assert ((left >= 0) & (wide >= 1) & (left + wide <= width)).all()


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 6), st.sampled_from([0, 0.6]))
def test_targets_are_the_shares_of_pixels_that_each_class_has(height, width, batch, crop):
    chain = replace(UNIFORM, cutmix=0.8, crop=crop)
    table = torch.from_numpy(draw(chain, (height,), 1, batch, (height, width, 3))[0])
    labels = torch.arange(batch) % 4
    painted = torch.eye(5)[labels, :, None, None].expand(-1, -1, *chain.output_size(height, width))
    mixed = reference.cutmix(painted, *table.T[columns.BOX_TOP : columns.BOX_RIGHT + 1])
    torch.testing.assert_close(mixed_targets(torch.eye(5)[labels], table), mixed.mean((2, 3)))


def test_targets_read_no_value_back():
    labels, table = (
        torch.empty(4, dtype=torch.int64, device="meta"),
        torch.empty(4, columns.COUNT, device="meta"),
    )
    assert mixed_targets(SingleLabel(tuple("abcdefg")).targets(labels), table).shape == (4, 7)
