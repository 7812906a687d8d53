import json
import signal
import subprocess
import sys

import pytest

from rsfast.cli.main import main
from rsfast.kernels.cpu import chain as numba_kernels
from tests.small import NET, OTHER_NET

QUICK = "--epochs 1 --batch-size 16 --no-pretrained --device cpu"
SCORES = {"oa", "kappa", "precision", "recall", "f1", "samples", "interval"}


@pytest.fixture
def run(monkeypatch, capsys):
    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["rsfast", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        assert bool(ended.value.code) == fails
        return ended.value.code if fails else capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("line", "keys", "words"),
    [
        (f"train --model {NET} --set hue=0 --protocol paper", set(), "Paper protocol"),
        (f"teach --teachers {NET},{OTHER_NET}", {"alpha"}, "Alpha: 0."),
        (f"distill --student {NET} --teachers {OTHER_NET}", {"teacher", "seconds"}, "student"),
        (f"two-speed --slow {NET}", {"stages"}, "T3 ensemble"),
    ],
)
def test_training_commands(run, data, line, keys, words):
    result = json.loads(run(f"{line} {QUICK} --json"))
    assert result.keys() >= {"run", "model", "test"} | keys
    assert result["test"].keys() == SCORES
    table = run(f"{line} {QUICK}")
    assert words in table
    assert f"{100 * result['test']['oa']:.2f}" in table


def test_commands_on_a_model(run, data, scenes, tmp_path):
    trained = json.loads(run(f"two-speed --slow {NET} {QUICK} --json"))
    model = trained["model"]
    assert json.loads(run(f"evaluate {model} --device cpu --json"))["test"] == trained["test"]
    assert "forest" in run(f"evaluate {model}")
    predictions = json.loads(run(f"predict {model} {scenes / 'lake'} --json"))["predictions"]
    assert predictions[0].keys() == {"path", "label", "confidence"}
    assert len(run(f"predict {model} {scenes / 'lake'} --top 2").splitlines()) == len(predictions) == 30
    assert "version 2.0" in run(f"info {model}")
    assert "90 images" in run(f"info scenes --sheet {tmp_path / 'sheet.png'}")
    assert (tmp_path / "sheet.png").exists()
    assert trained["run"] in run("info")
    assert "2.1 on all test images" in run(f"update {model} --device cpu")


def test_reproduce_prints_its_table(run, data):
    table = run(f"reproduce fst-models --data scenes --models {NET} --seeds 2 {QUICK}")
    assert all(words in table for words in (f"{NET}: FST", "±", "does not compare"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --model b11", "Unknown model 'b11'"),
        ("train --model b0 --data other", "--data: scenes"),
        ("train --model b0 --recipe best", "Unknown recipe"),
        ("train --model b0 --set hue", "KEY=VALUE"),
        ("train --model b0 --protocol fair", "Unknown protocol"),
        ("train --model b0 --train-ratio 20", "between 0 and 1"),
        ("train --model b0 --device tpu", "Unknown device"),
        ("train --model b0 --device cuda:99", "There is no 'cuda:99'"),
        ("train --model b0 --loader slow --no-pretrained", "no loader 'slow'"),
        ("evaluate missing.safetensors", "no model file"),
        ("reproduce table-99", "slt-table-4"),
        ("bench everything", "Unknown benchmark"),
    ],
)
def test_bad_input_gives_one_message_and_leaves_nothing(run, data, home, line, cause):
    assert cause in run(line, fails=True)
    assert not list(home.glob("runs/*"))


def test_help_needs_no_heavy_import():
    program = "import sys, rsfast.cli.main; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_the_demo_learns_and_stays_apart(run, home, monkeypatch):
    monkeypatch.setattr("rsfast.api.demo.TEACHERS", (OTHER_NET,))  # its own take minutes on one slow core
    result = json.loads(run("demo --json"))
    assert min(result["test"]["oa"], result["teacher"]["test"]["oa"]) > 0.7
    assert [path.name for path in home.iterdir()] == ["demo"]
    assert json.loads(run(f"evaluate {result['model']} --json"))["test"] == result["test"]


def test_doctor_checks_the_kernels_and_says_why_a_path_is_off(run):
    paths = {each["name"]: each for each in json.loads(run("doctor --device cpu --json"))["paths"]}
    assert not paths["GPU"]["active"]
    assert paths["GPU"]["reason"]
    assert 0 < paths["augmentation kernels (numba)"]["error"] < 1e-4
    assert 0 < paths["frozen models (OpenVINO)"]["error"] < 1e-3


def test_doctor_fails_on_a_wrong_kernel(run, monkeypatch):
    augment = numba_kernels.augment
    monkeypatch.setattr(numba_kernels, "augment", lambda *arguments: 0.95 * augment(*arguments))
    assert "here: augmentation kernels (numba)." in run("doctor --device cpu", fails=True)


def test_a_signal_that_a_library_turns_into_another_error_still_ends_quietly(run, monkeypatch, capsys):
    def info(*_, **__):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt as interrupt:
            raise SystemError from interrupt

    monkeypatch.setattr("rsfast.api.info.info", info)
    assert run("info", fails=True) == 128 + signal.SIGTERM
    assert capsys.readouterr().err == "Interrupted. The same command finishes the job.\n"
