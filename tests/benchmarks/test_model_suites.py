from unittest.mock import Mock

import pytest

import rsfast
from rsfast.benchmarks import training
from rsfast.benchmarks.columns import tabulate
from rsfast.benchmarks.measure import Contender, compare
from rsfast.models.names import TEACHERS
from rsfast.runtime import timing
from tests.small import NET, OTHER_NET


def test_sizes_are_the_published_ones():
    rows = rsfast.bench("flops", "b0,b1,r18,mbv2,teacher")["rows"]
    sizes = [(round(row["parameters"] / 1e6, 1), round(row["macs"] / 1e9, 2)) for row in rows]
    assert sizes == [(5.3, 0.50), (7.8, 0.74), (11.7, 2.37), (3.5, 0.39), (32.7, 4.52)]


def test_inference_contenders_compute_the_same_logits():
    rows = rsfast.bench("inference", NET, images=4, device="cpu")["rows"]
    engines = {row["implementation"]: row["engine"] for row in rows}
    assert engines.keys() >= {"rsfast", "plain", "tuned fp32", "onnxruntime fp32", "openvino fp32"}
    assert {engine for name, engine in engines.items() if name.startswith("rsfast")} == {"openvino"}
    for row in rows:
        assert row["relative_error"] < (1e-4 if row["precision"] == "fp32" else 0.3)
        assert row["table_seconds"] == pytest.approx(25_200 / row["images_per_second"])
        assert row["scaled_up"]
    header, cells = tabulate(rows)
    assert {len(line) for line in cells} == {len(header)}


@pytest.mark.parametrize("suite", ["train", "distill"])
def test_training_contenders_do_the_same_work(suite, monkeypatch):
    monkeypatch.setitem(TEACHERS, "teacher", (NET, OTHER_NET))
    monkeypatch.setattr(training, "BATCHES_IN_DATA", 2)
    rows = rsfast.bench(suite, NET, images=64, device="cpu")["rows"]
    losses = {row["implementation"]: row["loss"] for row in rows}
    assert {row["images"] for row in rows} == {320}
    assert [losses["tuned"], losses["plain"]] == pytest.approx([losses["rsfast"]] * 2, rel=0.2)
    if suite == "distill":
        assert losses["rsfast"] == losses["rsfast, stored logits"] > losses["rsfast, no teacher"]


def test_a_rate_is_that_of_the_median_round_and_contenders_take_turns(monkeypatch):
    log, seconds = [], iter([9, 9, 1, 4, 2, 4, 3, 4, 50, 4, 2, 4])

    def taking(name):
        return lambda: log.append((name, next(seconds)))

    monkeypatch.setattr(timing, "time", Mock(perf_counter=lambda: sum(each for _, each in log)))
    rows = compare("", {name: Contender(taking(name), 10, warm_up_calls=1) for name in "ab"}, images=50)
    assert "".join(name for name, _ in log) == "ab" * 6
    assert [(row["images_per_second"], row["spread"], row["seconds"]) for row in rows] == [
        (5, 24.5, 58),
        (2.5, 0, 20),
    ]
