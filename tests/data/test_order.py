import random
import tracemalloc

import numpy as np
import pytest

from isograd.data.order import Order, share_of
from isograd.errors import ConfigError


def epoch_of(order, epoch):
    first = epoch * order.steps_per_epoch + 1
    return np.concatenate([order.samples(step) for step in range(first, first + order.steps_per_epoch)]).tolist()


def test_an_epoch_repeats_no_sample_and_drops_only_the_short_last_batch():
    dice = random.Random(0)
    for size in [1, 2, 3, 255, 256, 257, 1025, *(dice.randint(4, 600) for _ in range(20))]:
        order = Order(size, dice.randint(1, size), dice.getrandbits(63))
        samples = epoch_of(order, dice.randint(0, 10**6))
        assert len(set(samples)) == len(samples) == size - size % order.batch_size
        assert set(samples) <= set(range(size))


def test_each_epoch_and_seed_has_its_own_order():
    orders = {tuple(epoch_of(Order(40, 8, seed), epoch)) for seed in range(5) for epoch in range(5)}
    assert len(orders) == 25


def test_every_sample_is_equally_likely_in_every_place():
    size, epochs = 6, 600
    counts = np.zeros((size, size))
    for step in range(1, epochs + 1):
        counts[np.arange(size), Order(size, size, 0).samples(step)] += 1
    chi_squared = ((counts - epochs / size) ** 2 / (epochs / size)).sum()
    assert chi_squared < 70  # a uniform shuffle averages 30, and passes 70 less than once in a thousand


def test_a_late_step_of_a_huge_dataset_needs_little_memory():
    tracemalloc.start()
    samples = Order(10**13, 1000, 0).samples(10**11)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200_000
    assert len(set(samples.tolist())) == 1000
    assert np.histogram(samples, 4, (0, 10**13))[0].min() > 200


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 20])
def test_shares_are_the_batch_in_order_and_nearly_equal(world_size):
    batch = Order(100, 13, 0).samples(3)
    shares = [share_of(batch, rank, world_size) for rank in range(world_size)]
    assert np.array_equal(np.concatenate(shares), batch)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(ConfigError, match="batch_size=11 is more than the 10 training samples"):
        Order(10, 11, 0)
