from functools import cache
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo import config as dynamo
from torch._functorch import config as functorch
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from rsfast.augment.routes import fastest_route
from rsfast.runtime import device, discovery
from rsfast.runtime.device import choose_runtime


@pytest.fixture
def second_gpu(monkeypatch, tmp_path):
    """As much of one as choosing a runtime asks for. Yields the call that starts Triton."""
    triton_driver, start = pytest.importorskip("triton.runtime").driver, Mock()
    monkeypatch.setattr(type(triton_driver), "active", Mock(get_current_target=start))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.delenv("RSFAST_EAGER", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(discovery, "_failure_on", lambda _: None)
    monkeypatch.setattr(device, "free_bytes", lambda _: 2**33)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(device, "_triton_failure", cache(device._triton_failure.__wrapped__))
    with dynamo.patch(recompile_limit=8), functorch.patch(backward_pass_autocast="same_as_forward"):
        yield start


@pytest.mark.parametrize("eager", ["", "1"])
def test_the_choices_for_a_gpu(second_gpu, monkeypatch, tmp_path, eager):
    monkeypatch.setenv("RSFAST_EAGER", eager)
    runtime = choose_runtime("cuda")
    assert dynamo.recompile_limit > 8
    assert (runtime.device.index, runtime.precision) == (1, "bf16")
    assert runtime.graphs == runtime.compile == second_gpu.called == (not eager)
    assert fastest_route(runtime.device) == ("reference" if eager else "triton")
    assert cache_dir() == str(tmp_path / "rsfast" / "inductor")


def test_a_gpu_without_a_c_compiler_keeps_its_graphs_and_says_so_once(second_gpu, capsys):
    second_gpu.side_effect = RuntimeError("Failed to find C compiler.")
    runtime = choose_runtime("cuda")
    assert (runtime.graphs, runtime.compile, fastest_route(runtime.device)) == (True, False, "reference")
    assert capsys.readouterr().err.count("Triton cannot start") == 1


@pytest.mark.parametrize(
    ("has_bf16", "groups", "precision"), [(True, 1, "bf16"), (True, 4, "fp32"), (False, 1, "fp32")]
)
def test_stock_layers_on_a_cpu_take_bf16_only_if_dense(monkeypatch, has_bf16, groups, precision):
    monkeypatch.setattr(device, "has_bf16", lambda _: has_bf16)
    assert (
        choose_runtime("cpu").for_stock_layers(torch.nn.Conv2d(4, 4, 3, groups=groups)).precision == precision
    )
