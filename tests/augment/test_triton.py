"""Triton reads TRITON_INTERPRET on import, so the checks that need no GPU run in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rsfast.augment.augmenter import Augmenter
from rsfast.augment.chain import Chain
from rsfast.augment.parameters import draw, mixed_targets
from rsfast.imagery.bands import RGB
from rsfast.imagery.units import Scaling
from rsfast.kernels.raw_batch import RawBatch
from rsfast.models.tasks import SingleLabel
from rsfast.runtime.graphs import EAGER_CALLS, CudaGraph

pytest.importorskip("triton")

HERE = Path(__file__).parent


def python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=HERE.parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kernels_match_the_reference_in_the_interpreter():
    assert " passed" in python(
        "-m", "pytest", "-q", "-m", "not gpu", HERE / "test_kernels.py", interpret=True
    )


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_kernels_compile_to_machine_code_without_fp64(architecture):
    built = json.loads(python(HERE / "compile_for_gpus.py", architecture, interpret=False))
    assert {kernel["name"] for kernel in built} == {"_scale", "_crop", "_sum_grey", "_warp", "_finish"}
    assert all(kernel["cubin_bytes"] and not kernel["fp64"] for kernel in built)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "reference"])
@pytest.mark.parametrize("crop", [0, 0.7])
def test_a_captured_graph_follows_new_tables_and_offsets_bit_for_bit(route, crop):
    chain, device, steps = (
        Chain(gate="uniform", per_image=True, crop=crop),
        torch.device("cuda"),
        EAGER_CALLS + 3,
    )
    stored = RawBatch.of(torch.randint(256, (40, 45, 51, 3), dtype=torch.uint8, device=device))
    augment = Augmenter(chain, stored.shape, RGB, Scaling.eight_bit(3), device, route)

    def step(indices, table):
        images = augment(stored._replace(offsets=stored.offsets[indices]), table)
        return torch.cat(
            [images.flatten(1), mixed_targets(SingleLabel(tuple("abcde")).targets(indices % 5), table)], dim=1
        )

    replayed, tables = (
        CudaGraph(step),
        torch.from_numpy(draw(chain, (0,), steps, 16, stored.shape)).to(device),
    )
    for indices, table in zip(torch.randint(40, (steps, 16), device=device), tables, strict=True):
        assert torch.equal(replayed(indices, table), step(indices, table))
