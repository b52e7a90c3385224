import random

import pytest
import torch
import torch.distributed as dist

from isograd.comm import GatherLayer, gather, gather_with_grad
from tests.ranks import run_ranks, this_process

DTYPES = (
    torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64, torch.int64,
    torch.int16, torch.uint16, torch.uint8, torch.bool, torch.float8_e4m3fn,
)  # fmt: skip


def draw_shares(seed, count, dtype):
    """Every rank draws every rank's share, so each knows the answer without communicating."""
    dice, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [dice.choice([0, 1, 2, 3, 3, 3]) for _ in range(dice.randint(1, 3))]
    dim = dice.randrange(-len(shape), len(shape))
    shares = []
    for _ in range(count):
        shape[dim] = dice.choice([0, 0, 1, 2, 5])
        values = torch.rand([*shape, 2], generator=generator, dtype=torch.float64) * 9
        shares.append((values > 4 if dtype == torch.bool else values.to(dtype))[..., 0])  # a strided view
    return shares, dim


def groups_of_this_rank():
    me = this_process()
    yield None, me.rank, me.world_size
    if me.world_size > 2:
        members = [0, 2] if me.world_size == 3 else [1, 2, 3]
        group = dist.new_group(members)
        if me.rank in members:
            yield group, members.index(me.rank), len(members)
        else:
            with pytest.raises(ValueError, match="not in the given group"):
                gather(torch.ones(1), group=group)


def check_values():
    for group, rank, size in groups_of_this_rank():
        for seed in range(88):
            shares, dim = draw_shares(seed, size, DTYPES[seed % len(DTYPES)])
            torch.testing.assert_close(gather(shares[rank], dim, group), torch.cat(shares, dim), rtol=0, atol=0)
            torch.testing.assert_close(gather(shares[rank], dim, group, concat=False), shares, rtol=0, atol=0)
        assert gather(torch.tensor(rank), group=group).tolist() == list(range(size))
        ragged = gather(torch.ones([rank + 1] * rank), group=group, concat=False)
        assert [part.shape for part in ragged] == [(r + 1,) * r for r in range(size)]


def two_derivatives(loss, tensor):
    (first,) = torch.autograd.grad(loss, tensor, create_graph=True)
    return first, *torch.autograd.grad(first.pow(2).sum(), tensor)


def check_derivatives():
    for group, rank, size in groups_of_this_rank():
        cases = [draw_shares(seed, size, torch.float64) for seed in range(30)]
        cases.append(([torch.tensor(r + 0.5, dtype=torch.float64) for r in range(size)], 0))
        for shares, dim in cases:
            parts = torch.atleast_1d(shares)
            whole = torch.cat(parts, dim).requires_grad_()
            plain = two_derivatives(sum(((r + 1) * whole).sin().sum() ** 2 for r in range(size)), whole)

            own = shares[rank].clone().requires_grad_()
            found = two_derivatives(((rank + 1) * gather_with_grad(own, group, dim)).sin().sum() ** 2, own)
            for derivative, expected in zip(found, plain, strict=True):
                share = expected.split([part.shape[dim] for part in parts], dim)[rank]
                torch.testing.assert_close(derivative, share.reshape(own.shape))


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_gather_equals_concatenation_for_any_shares_dim_dtype_and_group(world_size):
    run_ranks(world_size, check_values)


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_first_and_second_derivatives_equal_the_one_process_ones(world_size):
    run_ranks(world_size, check_derivatives)


def backward_traffic():
    own = torch.ones(dist.get_rank() + 1, 5, requires_grad=True)
    loss = GatherLayer.apply(own).sum()
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    calls = [(event.name, event.input_shapes[0]) for event in profile.events() if event.name.startswith("c10d::")]
    return calls, own.grad


def test_backward_sends_each_rank_only_its_own_rows():
    for rank, (calls, grad) in enumerate(run_ranks(3, backward_traffic)):
        assert calls == [("c10d::alltoall_base_", [3 * (rank + 1) * 5 * 4])]
        assert torch.equal(grad, torch.full((rank + 1, 5), 3.0))


def constant_empty_share():
    own = torch.ones(2, 3, requires_grad=True) if dist.get_rank() == 0 else torch.empty(0, 3)
    gather_with_grad(own).sum().backward()
    return own.grad


def test_an_empty_share_that_needs_no_gradient_still_joins_backward():
    assert torch.equal(run_ranks(2, constant_empty_share)[0], torch.full((2, 3), 2.0))


def check_mismatches():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="may differ only along dim 0"):
        gather(torch.ones(2, 3 + rank))
    with pytest.raises(TypeError, match="share a dtype"):
        gather(torch.ones(2, dtype=(torch.float32, torch.int32)[rank]))
    with pytest.raises(IndexError, match="out of range"):
        gather(torch.ones([2] * (rank + 1)), dim=1)
    return gather(torch.tensor([rank])).tolist()


def test_shares_that_do_not_fit_raise_on_every_rank_and_leave_the_group_usable():
    assert run_ranks(2, check_mismatches) == [[0, 1], [0, 1]]
