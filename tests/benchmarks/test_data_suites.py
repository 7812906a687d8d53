from importlib.util import find_spec

import pytest
import torch

from rsfast.benchmarks import convert, loader


@pytest.mark.parametrize("suite", [convert, loader], ids=["convert", "loader"])
def test_rsfast_and_its_peers_each_get_a_row(suite, monkeypatch):
    monkeypatch.setattr(suite, "SIDES", (32,))
    rows = suite.run(12, torch.device("cpu"))
    names = {row["implementation"] for row in rows}
    assert "rsfast" in names
    assert ("ffcv" in names) == bool(find_spec("ffcv"))
    assert all(row["images_per_second"] > 0 and row["seconds"] > 0 for row in rows)
