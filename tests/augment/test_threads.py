import sys

import pytest
import torch
from torch.utils.data import DataLoader

from rsfast.augment.augmenter import Augmenter
from rsfast.augment.chain import Chain
from rsfast.augment.parameters import draw
from rsfast.imagery.bands import RGB
from rsfast.imagery.units import Scaling
from rsfast.kernels.cpu import threads
from rsfast.kernels.raw_batch import RawBatch

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and GNU OpenMP's interface")


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def make_batch(_=None):
    chain = Chain(gate="uniform", per_image=True, crop=0.9)
    pixels = torch.randint(
        256, (96, 70, 66, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    raw = RawBatch.of(pixels)
    table = torch.from_numpy(draw(chain, (0,), 1, len(pixels), raw.shape)[0])
    return Augmenter(chain, raw.shape, RGB, Scaling.eight_bit(3), torch.device("cpu"))(raw, table)


@linux_only
def test_the_openmp_pool_is_pytorchs():
    assert threads.team() == 3


def test_the_chain_runs_without_openmp(monkeypatch):
    threaded = make_batch()
    monkeypatch.setattr(threads, "has_openmp", lambda: False)
    assert threads.team() == 1
    assert torch.equal(make_batch(), threaded)


def test_a_batch_does_not_depend_on_the_thread_count():
    threaded = make_batch()
    torch.set_num_threads(1)
    assert torch.equal(make_batch(), threaded)


@linux_only
def test_the_chain_runs_in_a_worker_forked_after_it_ran_here():
    expected = make_batch()
    loader = DataLoader([0], collate_fn=make_batch, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert torch.equal(next(iter(loader)), expected)
