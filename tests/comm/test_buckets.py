import random

import torch
import torch.distributed as dist

from isograd import comm
from tests.ranks import run_ranks


def assorted(seed):
    """Shapes that all ranks share, with values and strides that they do not."""
    dice, generator, tensors = random.Random(0), torch.Generator().manual_seed(seed), []
    for _ in range(60):
        shape = [dice.randrange(12) for _ in range(dice.randrange(4))]
        tensor = torch.randint(9, shape, generator=generator).to(
            dice.choice([torch.float32, torch.bfloat16, torch.int64])
        )
        tensors.append(tensor.mT.contiguous().mT if seed and tensor.ndim > 1 else tensor)
    return [*tensors, torch.nn.Parameter(torch.full([3], float(seed))), torch.eye(3).mul(seed + 1).to_sparse()]


def test_buckets_are_lazy_bounded_and_of_one_kind():
    taken = []
    buckets = comm.in_buckets((taken.append(tensor) or tensor for tensor in assorted(0)), 200)
    first = next(buckets)
    assert len(taken) < 10
    *dense, sparse = sorted([first, *buckets], key=lambda bucket: bucket.tensors[0].is_sparse)
    assert (len(sparse.tensors), sparse.tensors[0].is_sparse) == (1, True)
    assert all(len({t.dtype for t in bucket.tensors}) == 1 and bucket.pack().nbytes <= 200 for bucket in dense)
    assert sum(bucket.nbytes for bucket in dense) == sum(tensor.nbytes for tensor in taken[:-1])


def summed(async_op):
    tensors, sizes = assorted(dist.get_rank()), []
    comm.coalesced(
        iter(tensors), lambda flat: sizes.append(flat.numel()) or dist.all_reduce(flat, async_op=async_op), 600
    )
    for tensor, *parts in zip(tensors, assorted(0), assorted(1), strict=True):
        assert torch.equal(tensor.to_dense(), (parts[0] + parts[1]).to_dense())
    tensors, sends = assorted(dist.get_rank())[:-1], dist.get_rank() == 0
    comm.coalesced(tensors, lambda flat: dist.broadcast(flat, 0, async_op=async_op), 600, reads=sends, writes=not sends)
    assert all(map(torch.equal, tensors, assorted(0)))
    comm.coalesced([torch.zeros(10) for _ in range(100)], lambda flat: sizes.append(flat.numel()), 1000)
    return sizes[-4:]


def test_a_coalesced_collective_gives_each_tensor_its_own_result():
    for async_op in (False, True):
        assert run_ranks(2, summed, async_op) == [[250] * 4] * 2


def through_independent_groups():
    """The ranks swap places in it, which no subgroup of the default group allows."""
    for number in range(2):
        store = comm.open_rendezvous("127.0.0.1", 30) if dist.get_rank() == 1 else None
        port = comm.gather_objects(store and store.port)[1]
        group = comm.IndependentGroup(store or ("127.0.0.1", port), "same name", 1 - dist.get_rank(), 2, "gloo", 30)
        group.broadcast([tensor := torch.tensor([dist.get_rank() + number])])
        dist.all_reduce(tensor, group=group.backend)
        dist.all_reduce(tensor)
        assert tensor.item() == 4 * (1 + number)
        group.close()


def test_an_independent_group_can_be_made_again_beside_the_default_one():
    run_ranks(2, through_independent_groups)
