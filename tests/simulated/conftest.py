import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread(threads_are_left_alone):
    """These tensors are tiny, and on a busy machine threads would spend the time waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
