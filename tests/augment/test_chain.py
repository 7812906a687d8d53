import json
import subprocess
import sys
from dataclasses import asdict

import pytest

from rsfast.augment.chain import CHAINS, UNITS, Chain
from rsfast.runtime.errors import RsfastError


def test_defaults_are_the_papers():
    chain = CHAINS["slt"]
    assert [getattr(chain, unit) for unit in UNITS] == [0.5, 0.5, 0.5, 0.5, 0.3, 0.3, 0.5, 0.5]
    assert chain.probability("jitter") == 0.5
    assert chain.probability("grayscale") == pytest.approx(0.02275, abs=1e-5)
    assert not chain.per_image


def test_a_chain_survives_json_and_equal_chains_serialise_alike():
    chain = Chain(blur=1, crop=0.5, blur_sigma=(1, 2))
    restored = Chain(**json.loads(json.dumps(asdict(chain))))
    assert {chain} == {restored}
    assert json.dumps(asdict(chain)) == json.dumps(asdict(Chain(blur=1.0, crop=0.5, blur_sigma=(1.0, 2.0))))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("jitter", 1.5),
        ("cutmix", -0.1),
        ("blur", float("nan")),
        ("rotation", "often"),
        ("hue", 0.6),
        ("cutmix_alpha", 0),
        ("cutmix_alpha", float("inf")),
        ("crop", 176),
        ("gate", "normal"),
        ("per_image", "no"),
        ("blur_sigma", (2, 1)),
        ("blur_sigma", (0, 1)),
        ("crop_area", 0.5),
        ("crop_ratio", (1, 2, 3)),
    ],
)
def test_a_bad_value_is_refused_by_name(field, value):
    with pytest.raises(RsfastError, match=f"chain.{field} "):
        Chain(**{field: value})


def test_output_size():
    assert Chain().output_size(31, 64) == (31, 64)
    assert Chain(crop=176 / 256).output_size(256, 64) == (176, 44)
    assert Chain(crop=0.01).output_size(8, 8) == (1, 1)


def test_describing_a_chain_does_not_import_torch():
    script = "import sys, rsfast.augment.chain; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
