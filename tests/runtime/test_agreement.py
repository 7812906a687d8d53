import subprocess
import sys

PROGRAM = """
import math, torch
from rsfast.benchmarks.subjects import subject
from rsfast.inference.engine import Engine
from rsfast.inference.exporting.graph import build_graph
from rsfast.runtime.device import choose_runtime

model = subject("test_resnet", 32, classes=3)
for setting in "tf32", "ieee", "tf32":
    torch.backends.fp32_precision = setting
    assert Engine(model, choose_runtime("cpu")).route(math.inf).engine == "openvino"
    assert torch.backends.fp32_precision == torch.backends.cudnn.conv.fp32_precision == setting
    build_graph(model)
"""


def test_the_callers_fp32_setting_is_borne_and_kept():
    """In a process of its own, since other tests use the older flags, which cannot be undone."""
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
