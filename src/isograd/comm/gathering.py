"""Gather tensors whose sizes differ by rank, with or without a gradient."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from isograd.comm.groups import rank
from isograd.comm.shares import Shares, describe_shares, gather_shares, sum_own_rows


@overload
def gather(tensor: Tensor, dim: int = 0, group: ProcessGroup | None = None, concat: Literal[True] = True) -> Tensor: ...
@overload
def gather(
    tensor: Tensor, dim: int = 0, group: ProcessGroup | None = None, *, concat: Literal[False]
) -> list[Tensor]: ...
def gather(
    tensor: Tensor, dim: int = 0, group: ProcessGroup | None = None, concat: bool = True
) -> Tensor | list[Tensor]:
    """Concatenate every rank's tensor along `dim`, where sizes may differ or be 0. Collective.

    0-d tensors become a vector. With `concat=False` the result is a list by rank, and any
    size may differ. The result carries no gradient; see `gather_with_grad`.
    """
    (shares,) = describe_shares([tensor], group)
    return _concatenate(tensor, shares, dim, group) if concat else gather_shares(tensor, shares, group)


def gather_with_grad(tensor: Tensor, group: ProcessGroup | None = None, dim: int = 0) -> Tensor:
    """`gather`, differentiable. Collective, in the backward pass too.

    Backward sums every rank's gradient for the local rows, so each rank backpropagates its
    own share of the loss.
    """
    (shares,) = describe_shares([tensor], group)
    return gather_described(tensor, shares, group, dim)


def gather_described(tensor: Tensor, shares: Shares, group: ProcessGroup | None, dim: int = 0) -> Tensor:
    """`gather_with_grad` for a caller that already has the `shares`."""
    if shares.requires_grad and not tensor.requires_grad:
        # An empty share is often a constant. Its rank must still join the backward collective.
        tensor = tensor.detach().requires_grad_()
    return GatherLayer.apply(tensor, group, dim, shares)


class GatherLayer(torch.autograd.Function):
    """`GatherLayer.apply(tensor, group=None, dim=0)`. The tensor requires a gradient on all ranks or none."""

    @staticmethod
    def forward(
        ctx: Any,
        tensor: Tensor,
        group: ProcessGroup | None = None,
        dim: int = 0,
        shares: Shares | None = None,
    ) -> Tensor:
        shares = shares or describe_shares([tensor], group)[0]
        ctx.layout = (group, dim, shares)
        return _concatenate(tensor, shares, dim, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _SumOwnRows.apply(grads[0], *ctx.layout), None, None, None


class _SumOwnRows(torch.autograd.Function):
    """The transpose of `GatherLayer`. Each is the other's backward, so all higher derivatives are right."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: ProcessGroup | None, dim: int, shares: Shares) -> Tensor:
        ctx.layout = (group, dim, shares)
        own = sum_own_rows(whole.movedim(dim, 0), shares.lengths(dim), group)
        return own.movedim(0, dim).reshape(shares.shapes[rank(group)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return GatherLayer.apply(grads[0], *ctx.layout), None, None, None


def _concatenate(tensor: Tensor, shares: Shares, dim: int, group: ProcessGroup | None) -> Tensor:
    shares.lengths(dim)  # refuses shapes that do not fit before any data moves
    parts = [torch.atleast_1d(part) for part in gather_shares(tensor, shares, group)]
    return torch.cat(parts, dim)
