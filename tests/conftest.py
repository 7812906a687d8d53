import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import rsfast
from rsfast.augment import routes
from rsfast.data.generated import write_scenes

settings.register_profile("rsfast", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("rsfast")

# A GPU host needs no simulation, and may lack what that imports.
collect_ignore = ["simulated"] if torch.cuda.is_available() or not find_spec("rasterio") else []


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RSFAST_HOME", str(tmp_path / "home"))
    if torch.cuda.is_available():  # so that no test takes a route that another one chose
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def threads_are_left_alone():
    """FFCV changes their number. That slows all later work, and changes its rounding."""
    before = (threads := torch.get_num_threads)()
    yield
    assert threads() == before


@pytest.fixture(autouse=True)
def fast_routes_work(monkeypatch):
    """A run goes on without kernels that fail, so nothing else would notice."""
    failed = set()
    monkeypatch.setattr(routes, "_failed", failed)
    yield
    assert not failed


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("RSFAST_TEST_DATA"):
        pytest.skip("RSFAST_TEST_DATA does not name a folder of real imagery")
    return Path(os.environ["RSFAST_TEST_DATA"])


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("sources") / "scenes", classes=3, per_class=30, size=32)


@pytest.fixture
def data(scenes):
    return rsfast.convert(scenes)


@pytest.fixture
def card(request):
    """A simulated GPU. Parametrize it indirectly to give `simulated_card` other arguments."""
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        pytest.skip("a real GPU is present")
    from tests.simulated import simulated_card  # a GPU host's older PyTorch cannot import it

    with simulated_card(**getattr(request, "param", {})) as card:
        yield card
