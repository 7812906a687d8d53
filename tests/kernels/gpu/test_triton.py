"""Triton reads TRITON_INTERPRET on import, so the checks that need no GPU run in processes of their own."""

import json
from pathlib import Path

from tests.augment.test_triton import python

SHARED_BYTES = 99 << 10  # the most that every card since Ampere gives a program


def test_kernels_match_their_references_in_the_interpreter():
    # `cpu` is the parameter of the `device` fixture.
    assert " passed" in python("-m", "pytest", "-q", "-k", "cpu", Path(__file__).parent, interpret=True)


def test_kernels_compile_for_sm_80_and_sm_90_without_spills_or_narrow_accesses():
    built = json.loads(python("-m", "tests.kernels.gpu.compile_for_gpus", interpret=False))
    assert {kernel["name"] for kernel in built} == {"_depthwise", "_means", "_pointwise"}
    for kernel in built:
        assert kernel["cubin_bytes"]
        assert not kernel["fp64"]
        assert not kernel["spilled_bytes"], kernel
        assert kernel["shared_bytes"] <= SHARED_BYTES, kernel
        assert kernel["tensor_cores"] or kernel["name"] != "_pointwise"
        assert "b16" not in kernel["stores"] or kernel["name"] != "_depthwise"
