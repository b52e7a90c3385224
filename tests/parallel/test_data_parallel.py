import copy

import torch
import torch.distributed as dist

from isograd.parallel.data_parallel import DataParallel, Replicated
from tests.ranks import run_ranks


def test_a_large_tables_gradient_does_not_grow_with_the_number_of_passes():
    parallel = DataParallel(table := torch.nn.Embedding(1000, 4))
    for passes in (1, 2, 3):
        with parallel.accumulating(last=False):
            table(torch.arange(7)).sum().backward()
        assert not table.weight.grad.is_sparse
        assert table.weight.grad[:, 0].tolist() == [passes] * 7 + [0] * 993


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(4, 4)  # so that the table lies amid its bucket
        self.table = torch.nn.Embedding(1000, 4)
        self.last = torch.nn.Linear(4, 1)

    def forward(self, ids):
        states = self.table(ids)
        return self.last(self.first(states).sin()).sum() - 9 * states[::2].sum()  # some rows' are all negative


def check_sums():
    torch.manual_seed(0)
    plain = copy.deepcopy(model := Reader().double())
    parallel = Replicated(model, has_unused=False)
    for count in (5, 0, 900, 30):  # few rows, none, most, and few again
        ids = torch.randint(1000, (dist.get_world_size(), 2, count))
        for number, own in enumerate(ids[dist.get_rank()]):
            with parallel.accumulating(last=number == 1):
                parallel.module(own).backward()
        sum(map(plain, ids.flatten(0, 1))).backward()
        torch.testing.assert_close(*([p.grad for p in side.parameters()] for side in (model, plain)))
        model.zero_grad(), plain.zero_grad()


def test_ranks_that_use_different_rows_of_a_table_get_the_whole_sum():
    run_ranks(3, check_sums)
