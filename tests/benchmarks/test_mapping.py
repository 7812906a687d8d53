import sys

import pytest

pytest.importorskip("rasterio")  # a GPU host may lack it

from rsfast.benchmarks import mapping
from rsfast.benchmarks.measure import ROUNDS
from rsfast.inference import engine as engines
from rsfast.inference.mapping.labelling import Labeller
from rsfast.runtime.device import choose_runtime
from tests.small import NET


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_every_round_maps_the_whole_scene(monkeypatch):
    labelled, label = [], Labeller.__call__
    monkeypatch.setattr(Labeller, "__call__", lambda self, cut: labelled.append(cut) or label(self, cut))
    monkeypatch.setattr(engines.Engine, "is_large_job", lambda *_: False)  # spares the engine's preparation
    monkeypatch.setattr(mapping, "SIDE", 32)
    monkeypatch.setattr(mapping, "DISTINCT_IMAGES", 6)
    monkeypatch.setattr(mapping, "MEMORY_SIDES", (100,))
    *speeds, memory = mapping.run([NET], 4 * ROUNDS, choose_runtime("cpu"), full=True)
    assert [(row["subject"].removeprefix(NET), row["implementation"]) for row in speeds] == [
        ("", "model alone"),
        (", predict", "rsfast"),
        (", predict", "decoding alone"),
        (", map", "rsfast"),
        (", map", "decoding alone"),
    ]
    assert {row["images"] for row in speeds} == {4 * ROUNDS}
    assert [len(cut.windows) for cut in labelled] == [4] * (ROUNDS + 1)
    assert memory["images"] == 16
    assert 0 < memory["peak_memory_mb"] < 2000
