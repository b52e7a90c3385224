import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.flop_counter import FlopCounterMode

from isograd.losses import softmax_contrastive, tiles
from tests.ranks import run_ranks, this_process


def plain_loss(a, b, scale, symmetric=True):
    logits, pairs = scale * a @ b.T, torch.arange(len(a), device=a.device)
    one_way = cross_entropy(logits, pairs)
    return (one_way + cross_entropy(logits.T, pairs)) / 2 if symmetric else one_way


def draw_pairs(count, agreement=0.3, dim=16):
    a, noise = torch.randn(2, count, dim, generator=torch.Generator().manual_seed(count))
    return normalize(a), normalize(agreement * a + noise)


def with_gradients(function, *inputs, dtype=None):
    leaves = [torch.as_tensor(x).detach().to(dtype).requires_grad_() for x in inputs]
    loss = function(*leaves)
    return loss.detach(), *torch.autograd.grad(3 * loss, leaves)


def assert_near(found, expected, whole=None, tolerance=1e-5):
    largest = (expected if whole is None else whole).abs().max().item()
    torch.testing.assert_close(found.double().cpu(), expected.double(), rtol=0, atol=tolerance * largest + 1e-20)


def check_against_plain(splits):
    tiles.CPU_TILE = (3, 4)
    rank = this_process().rank
    for counts, scale, symmetric in itertools.product(splits, (1.0, 14.3, 100.0), (True, False)):
        a, b = draw_pairs(sum(counts))
        own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        loss, grad_a, grad_b, grad_scale = with_gradients(
            lambda *x, both=symmetric: softmax_contrastive(*x, symmetric=both, grad_reduction="sum"),
            a[own],
            b[own],
            scale,
        )
        if dist.is_initialized():
            dist.all_reduce(grad_scale)
        plain = with_gradients(lambda *x, both=symmetric: plain_loss(*x, both), a, b, scale, dtype=torch.float64)
        assert_near(loss, plain[0])
        assert_near(grad_a, plain[1][own], plain[1])
        assert_near(grad_b, plain[2][own], plain[2])
        assert_near(grad_scale, plain[3], plain[3].abs().clamp(min=0.1))  # its terms can cancel to nearly 0
    return loss.item()


@pytest.mark.parametrize(
    "splits",
    [
        [(1,), (4,), (13,)],
        [(7, 5), (0, 9)],
        [(5, 4, 4), (11, 0, 1)],
        [(1, 1, 1, 0), (0, 0, 0, 6), (4, 3, 3, 3)],
    ],
    ids=lambda splits: f"{len(splits[0])} ranks",
)
def test_uneven_and_empty_shares_give_the_one_process_loss_and_gradient(splits):
    assert len(set(run_ranks(len(splits[0]), check_against_plain, splits))) == 1


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right, self.log_scale = nn.Linear(16, 8), nn.Linear(16, 8), nn.Parameter(torch.tensor(2.0))

    def forward(self, x, y):
        return normalize(self.left(x)), normalize(self.right(y)), self.log_scale.exp()


def gradient_under_stock_ddp(members, counts):
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        return None
    model = nn.parallel.DistributedDataParallel(TwoTowers(), process_group=group)
    x, y = (rows.split(counts)[dist.get_rank(group)] for rows in draw_pairs(sum(counts)))
    softmax_contrastive(*model(x, y), group=group).backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(("members", "counts"), [([0, 1, 2], [7, 0, 5]), ([1, 2], [7, 5])])
def test_a_users_own_loop_under_stock_ddp_gets_the_true_gradient(members, counts):
    model = TwoTowers()
    plain_loss(*model(*draw_pairs(sum(counts)))).backward()
    results = run_ranks(3, gradient_under_stock_ddp, members, counts)
    for member in members:
        for found, parameter in zip(results[member], model.parameters(), strict=True):
            assert_near(found, parameter.grad)


@pytest.mark.parametrize("scale", [30.0, 31.0, 100.0, -100.0])  # the first is the last with small logits
@pytest.mark.parametrize("agreement", [-30.0, 0.0, 1.2], ids=["opposed", "random", "confident"])
def test_large_scales_are_stable_however_wrong_or_confident_the_model_is(agreement, scale):
    a, b = draw_pairs(50, agreement * (1 if scale > 0 else -1), dim=32)
    plain = with_gradients(plain_loss, a, b, scale, dtype=torch.float64)
    for found, expected in zip(with_gradients(softmax_contrastive, a, b, scale), plain, strict=True):
        assert_near(found, expected, tolerance=3e-5)


def check_with_one_ranks_rows_long():
    a, b = draw_pairs(12, dim=4)
    a[6:] *= 20
    own = slice(6 * dist.get_rank(), 6 * dist.get_rank() + 6)
    found = with_gradients(lambda x, y: softmax_contrastive(x, y, 10.0, grad_reduction="sum"), a[own], b[own])
    plain = with_gradients(lambda x, y: plain_loss(x, y, 10.0), a, b, dtype=torch.float64)
    assert_near(found[0], plain[0])
    for grad, whole in zip(found[1:], plain[1:], strict=True):
        assert_near(grad, whole[own], whole)


def test_a_rank_with_small_logits_works_with_one_whose_powers_would_overflow():
    run_ranks(2, check_with_one_ranks_rows_long)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_does_not_lower_the_precision(device, dtype):
    a, b = (rows.to(dtype) for rows in draw_pairs(40))
    plain = with_gradients(plain_loss, a, b, 100.0, dtype=torch.float64)
    with torch.autocast(device, torch.bfloat16):
        loss, grad_a, _, grad_scale = with_gradients(softmax_contrastive, a.to(device), b.to(device), 100.0)
    assert loss.dtype == torch.float32
    assert_near(loss, plain[0])
    assert_near(grad_scale, plain[3])
    assert_near(grad_a, plain[1], tolerance=max(1e-5, torch.finfo(dtype).eps))


def test_a_frozen_side_and_a_fixed_scale_leave_the_other_gradient_right():
    a, b = draw_pairs(9)
    plain = with_gradients(plain_loss, a, b, 20.0)
    assert_near(with_gradients(lambda x: softmax_contrastive(x, b, 20), a)[1], plain[1])
    assert_near(with_gradients(lambda y: softmax_contrastive(a, y, 20), b)[1], plain[2])
    assert_near(with_gradients(lambda s: softmax_contrastive(a, b, s), [20.0])[1][0], plain[3])


def test_a_nan_embedding_is_not_hidden():
    a, b = draw_pairs(9)
    b[4, 0] = torch.nan
    assert all(value.isnan().any() for value in with_gradients(softmax_contrastive, a, b, 20.0))


def test_the_full_logits_are_never_allocated():
    count = 4096
    with torch.profiler.profile(profile_memory=True) as profile:
        with_gradients(softmax_contrastive, *draw_pairs(count), 20.0)
    assert 0 < max(event.cpu_memory_usage for event in profile.events() if event.name.startswith("aten")) <= count**2


def product_flops(count):
    me = this_process()
    a, b = (rows.chunk(me.world_size)[me.rank] for rows in draw_pairs(count))
    in_place = {torch.ops.aten.addmm_: lambda _, x, y, **kwargs: 2 * x[0] * x[1] * y[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        with_gradients(softmax_contrastive, a, b, 20.0)
    return counter.get_total_flops()


def test_each_rank_does_its_share_of_four_products():
    assert run_ranks(4, product_flops, 32) == [4 * (2 * 32 * 32 * 16) // 4] * 4


def check_refusals():
    with pytest.raises(ValueError, match="must both be"):
        softmax_contrastive(torch.ones(2, 4), torch.ones(2 + dist.get_rank(), 4), 1.0)
    with pytest.raises(ValueError, match="No rank has a pair"):
        softmax_contrastive(torch.ones(0, 4), torch.ones(0, 4), 1.0)
    with pytest.raises(ValueError, match="grad_reduction"):
        softmax_contrastive(torch.ones(2, 4), torch.ones(2, 4), 1.0, grad_reduction="avg")


def test_bad_input_on_one_rank_raises_on_all():
    run_ranks(2, check_refusals)
