"""Ulysses attention (Jacobs and others, 2023): each rank trades its part of a row for a part of the heads."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import scaled_dot_product_attention


@torch.compiler.disable
def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, group: ProcessGroup | None, window: int | None, **options: Any
) -> Tensor:
    """From [rows, heads, part, width] to [rows, part, heads, width]. Collective, in backward too."""
    if group is not None:
        if (copies := group.size() // math.gcd(group.size(), key.shape[1])) > 1:  # too few key heads to share out
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        query, key, value = (_Trade.apply(tensor, group, 1, 2) for tensor in (query, key, value))
    mask = None
    if window and window < (length := query.shape[2]):
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True, **options)
    return (output if group is None else _Trade.apply(output, group, 2, 1)).transpose(1, 2).contiguous()


class _Trade(torch.autograd.Function):
    """Deal out equal parts of one dimension, and join what arrives along another."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, dealt: int, joined: int) -> Tensor:
        ctx.undo = group, joined, dealt
        sent = torch.stack(tensor.chunk(group.size(), dealt)).contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return torch.cat(received.unbind(), joined)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Trade.apply(grad, *ctx.undo), None, None, None
