"""What a real process prints beside rsfast's own words."""

import subprocess
import sys

from tests.small import NET

LAST_WORDS = "The commands have returned.\n"
PROGRAM = f"""
import shlex, sys
from rsfast.cli.main import main

for line in sys.argv[1:]:
    sys.argv[1:] = shlex.split(line)
    try:
        main()
    except SystemExit as ended:
        assert not ended.code, ended.code
sys.stderr.write({LAST_WORDS!r})
"""


def test_libraries_neither_warn_nor_print_at_exit(data, tmp_path):
    """Between them, these commands load Triton, numba, ONNX, ONNX Runtime and OpenVINO."""
    commands = [
        f"train --model {NET} --epochs 1 --batch-size 16 --no-pretrained --device cpu --out run",
        "export run --out model.onnx",
        "doctor --device cpu",
    ]
    finished = subprocess.run(
        [sys.executable, "-c", PROGRAM, *commands], cwd=tmp_path, capture_output=True, text=True
    )
    assert finished.stderr.endswith(LAST_WORDS), finished.stderr
    assert "Warning" not in finished.stderr
