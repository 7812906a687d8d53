import pytest
import torch
from torch._dynamo import config as dynamo
from torch._functorch import config as functorch
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from rsfast.runtime import device
from rsfast.runtime.device import choose_runtime


@pytest.mark.parametrize("eager", ["", "1"])
def test_the_choices_for_a_gpu(monkeypatch, tmp_path, eager):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("RSFAST_EAGER", eager)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    with dynamo.patch(recompile_limit=8), functorch.patch(backward_pass_autocast="same_as_forward"):
        runtime = choose_runtime("cuda")
        assert dynamo.recompile_limit > 8
    assert (runtime.device.index, runtime.precision, runtime.graphs) == (1, "bf16", not eager)
    assert cache_dir() == str(tmp_path / "rsfast" / "inductor")


@pytest.mark.parametrize(
    ("has_bf16", "groups", "precision"), [(True, 1, "bf16"), (True, 4, "fp32"), (False, 1, "fp32")]
)
def test_stock_layers_on_a_cpu_take_bf16_only_if_dense(monkeypatch, has_bf16, groups, precision):
    monkeypatch.setattr(device, "has_bf16", lambda _: has_bf16)
    assert (
        choose_runtime("cpu").for_stock_layers(torch.nn.Conv2d(4, 4, 3, groups=groups)).precision == precision
    )
