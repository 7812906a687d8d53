"""A GPU host runs the checkout as it is, with Python 3.12 and only some of the libraries."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

from rsfast.data.generated import write_scenes
from tests.small import NET, OTHER_NET

ROOT = Path(__file__).parents[1]
MISSING = "rasterio simplejpeg openvino libarchive shapely pyogrio affine nvidia.dali ffcv"
WITHOUT_LIBRARIES = f"""
import sys
sys.modules.update(dict.fromkeys({MISSING!r}.split()))
"""
COMMANDS = """
import gc, inspect, runpy, shlex
from rsfast.cli.main import app
runpy.run_path("tools/gpu-check")
for line in sys.argv[1:]:
    assert not app(shlex.split(line), standalone_mode=False), line

# Python 3.12 evaluates annotations as it defines a function or a class.
for each in gc.get_objects():
    if type(each) in (type(lambda: None), type) and str(each.__module__).startswith("rsfast"):
        inspect.get_annotations(each)
"""


def run_on_the_host(program, *arguments):
    command = [sys.executable, "-c", WITHOUT_LIBRARIES + program, *arguments]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_the_syntax_is_that_of_python_3_12():
    tools = [each for each in ROOT.glob("tools/*") if each.is_file()]
    scripts = [each for each in tools if each.read_bytes().startswith(b"#!/usr/bin/env python")]
    assert ROOT / "tools/gpu-check" in scripts
    for path in *ROOT.glob("rsfast/**/*.py"), *ROOT.glob("tests/**/*.py"), *scripts:
        ast.parse(path.read_bytes(), path, feature_version=(3, 12))


def test_the_gpu_tests_are_collected():
    program = "import pytest; sys.exit(pytest.main(['--collect-only', '-q', '-m', 'gpu']))"
    assert "tests/recipes/test_single.py" in run_on_the_host(program)


def test_the_commands_run(tmp_path):
    folder = write_scenes(tmp_path / "jpegs", classes=2, per_class=20, size=32, suffix=".jpg")
    archive = shutil.make_archive(tmp_path / "zipped", "zip", folder)
    quick = "--epochs 1 --batch-size 16 --no-pretrained --device cpu"
    student = tmp_path / "student"
    printed = run_on_the_host(
        COMMANDS,
        f"convert '{folder}'",
        f"convert '{archive}'",
        f"train --data jpegs --model {NET} {quick}",
        f"distill --data zipped --student {NET} --teachers {OTHER_NET} --out '{student}' {quick}",
        f"evaluate '{student}' --device cpu",
        f"predict '{student}' '{folder}' --device cpu",
        f"bench inference --models {NET} --images 2 --device cpu",
        "doctor --device cpu --json",
    )
    assert "the openvino package is not installed" in printed
