import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader

from rsfast.augment import threads
from rsfast.augment.augmenter import Augmenter
from rsfast.augment.chain import Chain
from rsfast.augment.parameters import draw
from rsfast.data.decoding import RGB
from rsfast.data.raw import RawBatch
from rsfast.data.scaling import Scaling

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and GNU OpenMP's interface")


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["openmp", "python"])
def either_pool(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(threads, "openmp_parallel", lambda: None)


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
    assert threads.openmp_parallel() is not None


@pytest.mark.usefixtures("either_pool")
def test_work_runs_on_all_threads_at_once():
    barrier, arrivals = threading.Barrier(3, timeout=30), []
    threads.run_on_threads(lambda: arrivals.append(barrier.wait()), at_most=8)
    assert sorted(arrivals) == [0, 1, 2]


@pytest.mark.usefixtures("either_pool")
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_error_on_a_thread_reaches_the_caller(error):
    def work():
        raise error

    with pytest.raises(error):
        threads.run_on_threads(work, at_most=3)


@pytest.mark.usefixtures("either_pool")
def test_a_batch_does_not_depend_on_the_thread_count():
    threaded = make_batch()
    torch.set_num_threads(1)
    assert torch.equal(make_batch(), threaded)


@linux_only
def test_the_chain_runs_in_a_worker_forked_after_it_ran_here():
    expected = make_batch()
    loader = DataLoader([0], collate_fn=make_batch, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert torch.equal(next(iter(loader)), expected)
