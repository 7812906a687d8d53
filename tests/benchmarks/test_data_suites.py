"""Rates compare only if every contender does the whole of the same work."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

import rsfast
from rsfast.benchmarks import convert, loader
from rsfast.kernels.raw_batch import RawBatch

CPU = torch.device("cpu")


def test_rsfast_and_ffcv_convert_to_the_same_pixels(tmp_path):
    pytest.importorskip("ffcv")
    source = convert.write_jpegs(tmp_path / "jpegs", 12, 32)
    convert._convert(source, tmp_path / "ours")
    convert._write_with_ffcv(source, tmp_path / "theirs.beton")
    ours, theirs = rsfast.open_dataset(tmp_path / "ours"), rsfast.convert(tmp_path / "theirs.beton")
    assert len(ours) == 12
    assert sorted(zip(ours.hashes, ours.labels, strict=True)) == sorted(
        zip(theirs.hashes, theirs.labels, strict=True)
    )


def test_a_conversions_rate_counts_the_images_that_were_converted(monkeypatch):
    converted, convert_listing = [], convert.convert_listing
    monkeypatch.setattr(convert, "SIDES", (32,))
    monkeypatch.setattr(convert, "find_spec", lambda _: None)  # FFCV takes seconds to start
    monkeypatch.setattr(
        convert, "convert_listing", lambda *given: converted.append(len(convert_listing(*given)))
    )
    rows = {row["implementation"]: row for row in convert.run(12, CPU) if "JPEG folder" in row["subject"]}
    assert {row["images"] for row in rows.values()} == {sum(converted[1:])}  # the first is the warm-up


def test_a_loaders_rate_counts_the_images_that_were_delivered(monkeypatch):
    delivered, gather = [], RawBatch.gather
    monkeypatch.setattr(loader, "SIDES", (32,))
    monkeypatch.setattr(RawBatch, "gather", lambda batch: delivered.append(gather(batch).numpy()))
    rows = {row["implementation"]: row for row in loader.run(2 * loader.BATCH, CPU)}
    assert ("ffcv" in rows) == bool(find_spec("ffcv"))
    assert {row["images"] for row in rows.values()} == {len(np.concatenate(delivered[2:]))}
