import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rsfast.data.order import epoch_order, evaluation_order

counts, batch_sizes = st.integers(1, 200), st.integers(1, 64)


@given(counts, batch_sizes)
def test_an_epoch_is_a_permutation_filled_up_from_the_next(count, batch_size):
    indices = 3 * np.arange(count)
    order, following = (epoch_order(indices, batch_size, (1, 2), epoch) for epoch in (5, 6))
    assert order.shape == following.shape == (-(-count // min(batch_size, count)), min(batch_size, count))
    assert sorted(order.flat[:count]) == indices.tolist()
    assert order.ravel()[count:].tolist() == following.ravel()[: order.size - count].tolist()


def test_the_order_depends_on_key_and_epoch_alone():
    arguments = [((0,), 0), ((0,), 0), ((0,), 1), ((1,), 0), ((0, 0), 0)]
    assert len({epoch_order(np.arange(50), 8, *each).tobytes() for each in arguments}) == 4


def test_balancing_draws_classes_equally_and_repeats_only_the_rare():
    labels = np.repeat([0, 1, 2], [10, 95, 5])
    order = epoch_order(np.arange(10, 110), 10, (0,), 0, labels).ravel()
    assert np.bincount(labels[order]).tolist() == [0, 50, 50]
    assert len(set(order)) == 55


@given(counts, batch_sizes)
def test_evaluation_is_in_order_and_padded_with_the_last(count, batch_size):
    order = evaluation_order(np.arange(count), batch_size)
    assert order.shape == (-(-count // batch_size), batch_size)
    assert order.ravel().tolist() == np.minimum(np.arange(order.size), count - 1).tolist()
