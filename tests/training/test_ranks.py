"""Two real processes under torchrun, joined by gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rsfast
from rsfast.recipes.setup import Setup
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.files import read_json
from tests.small import same_weights
from tests.training.on_two_ranks import PIPELINE, first_gradient


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture
def home(folder, monkeypatch):
    monkeypatch.setenv("RSFAST_HOME", str(folder / "home"))


@pytest.fixture(scope="module")
def ranks(folder, scenes):
    (folder / "pipeline.toml").write_text(PIPELINE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RSFAST_HOME", str(folder / "home"))
        rsfast.convert(scenes)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        on_this_machine = ["--standalone", "--local-addr=127.0.0.1"]
        job = subprocess.run(
            [*torchrun, *on_this_machine, "-m", "tests.training.on_two_ranks", folder],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=600,
        )
    if job.returncode:
        pytest.fail(job.stderr[-5000:], pytrace=False)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_the_gradient_is_one_processs_on_the_global_batch(ranks):
    expected = first_gradient(choose_runtime("cpu"))
    assert torch.equal(ranks[0]["gradient"], ranks[1]["gradient"])
    assert (ranks[0]["gradient"] - expected).norm() < 1e-4 * expected.norm()


def test_both_get_the_result_that_the_model_file_gives(ranks):
    run = Path(ranks[0]["run"])
    assert ranks[0]["test"] == ranks[1]["test"] == rsfast.evaluate(run, device="cpu")["test"]
    assert read_json(run / "environment.json")["ranks"] == 2
    assert read_json(run / "settings.json")["batch_sizes"] == [16]


def test_each_test_image_is_scored_once(ranks):
    test = Setup(rsfast.open_dataset("scenes"), choose_runtime("cpu"), protocol="paper").split.test
    assert ranks[0]["scored"] + ranks[1]["scored"] == test.tolist()
    assert len(ranks[0]["scored"]) == len(ranks[1]["scored"])


def test_one_rank_writes_and_both_hear_of_its_errors(ranks):
    assert [bool(rank["shared_writes"]) for rank in ranks] == [True, False]
    assert all("holds a run that differs" in rank["error"] for rank in ranks)


def test_a_shared_run_resumes_bit_for_bit(ranks):
    assert same_weights(Path(ranks[0]["run"]), Path(ranks[0]["resumed"]))


def test_reproduce_gives_each_rank_runs_of_its_own(ranks):
    runs = [[Path(path).parent for path in rank["own_writes"] if ".metrics.json" in path] for rank in ranks]
    assert [sorted(run.name.partition("-")[0] for run in own) for own in runs] == [
        ["distill", "teach", "train"],
        ["distill", "train"],
    ]
    assert {read_json(run / "environment.json")["ranks"] for own in runs for run in own} == {1}
    assert ranks[0]["rows"] == ranks[1]["rows"]


def test_no_gloo_thread_outlives_python(ranks):
    """One that does may abort a job that has finished."""
    assert all(rank["threads_at_work"] for rank in ranks)
    assert [rank["threads_at_exit"] for rank in ranks] == [[], []]
