import torch

from isograd.parallel.data_parallel import DataParallel


def test_a_large_tables_gradient_does_not_grow_with_the_number_of_passes():
    parallel = DataParallel(table := torch.nn.Embedding(1000, 4))
    for passes in (1, 2, 3):
        with parallel.accumulating(last=False):
            table(torch.arange(7)).sum().backward()
        assert not table.weight.grad.is_sparse
        assert table.weight.grad[:, 0].tolist() == [passes] * 7 + [0] * 993
