"""Real processes, stopped by real signals at seeded moments. Conversion and mapping have their own."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

import rsfast
from rsfast.cli.main import main
from rsfast.data.generated import write_scenes
from rsfast.training import loop
from tests.small import NET, OTHER_NET, QUICK, same_weights

SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT
COMMANDS = {
    "train": f"train --model {NET} --recipe fst --protocol paper --epochs 4",
    "teach": f"teach --teachers {NET},{OTHER_NET} --epochs 3",
    "distill": f"distill --student {NET} --teachers {OTHER_NET} --epochs 4 --set average=0.5",
    "two-speed": f"two-speed --slow {NET} --epochs 2",
    "update": "update {model} --major --epochs 3",
    "reproduce": f"reproduce fst-models --models {NET} --seeds 2 --epochs 2",
}

# Each process is forked from one that has done the imports, which take longer than the jobs.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["rsfast.api.reproduce", "rsfast.kernels.cpu.chain", "rsfast.cli.main"])


def command(line, home, ready):
    os.environ["RSFAST_HOME"] = str(home)
    sys.argv = ["rsfast", *line.split(), "--no-pretrained", "--batch-size", "16", "--device", "cpu", "--json"]
    sys.stdout, sys.stderr = ((home / name).open("w") for name in ("stdout", "stderr"))
    loop.SHARE_OF_TIME_FOR_CHECKPOINTS = 1  # so that a signal often falls inside a write
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ready.set()
    main()


def run(line, home, stop=None, after=None):
    """Return the exit code, and how long it took."""
    ready = processes.Event()
    process = processes.Process(target=command, args=(line, home, ready))
    process.start()
    assert ready.wait(120)
    started = time.monotonic()
    process.join(after)
    if process.is_alive():
        os.kill(process.pid, stop)
        process.join()
    return process.exitcode, time.monotonic() - started


def models(home):
    return sorted(home.glob("runs/*/model.safetensors"))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_finishes_the_job_bit_for_bit(name, data, home, tmp_path):
    line = f"{COMMANDS[name]} --data scenes"
    if name == "update":
        model = rsfast.two_speed(slow=NET, **QUICK).model
        rsfast.convert(write_scenes(tmp_path / "more", classes=3, per_class=10, size=32, seed=1))
        line = f"{COMMANDS[name].format(model=model)} --data more"
    unbroken = Path(shutil.copytree(home, tmp_path / "unbroken"))
    code, seconds = run(line, unbroken)
    assert code == 0, (unbroken / "stderr").read_text()

    moments, codes = random.Random(name), []
    for stop in moments.sample(SIGNALS, 3):
        code, _ = run(line, home, stop, after=seconds * moments.uniform(0.15, 0.55))
        assert code in (0, -stop, 128 + stop), (home / "stderr").read_text()
        codes.append(code)
    assert any(codes)
    assert run(line, home)[0] == 0, (home / "stderr").read_text()

    expected, found = (json.loads((each / "stdout").read_text()) for each in (unbroken, home))
    assert found.get("test", found.get("rows")) == expected.get("test", expected.get("rows"))
    assert [each.parent.name for each in models(home)] == [each.parent.name for each in models(unbroken)]
    assert all(map(same_weights, models(home), models(unbroken)))
