"""DDP's hook: sum a bucket of gradients over the ranks, where DDP would average it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isograd.timing import switch_to


def sum_bucket(tables: set[Tensor], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    if bucket.is_last():  # from here on, the backward pass only waits
        switch_to("communication")
    whole = bucket.buffer()
    for parameter, grad in zip(bucket.parameters(), bucket.gradients(), strict=True):
        if whole.is_cpu and parameter in tables:  # a GPU would have to be waited for, to learn the rows
            return _sum_used_rows(whole, grad)
    return _sum_whole(whole)


def _sum_whole(whole: Tensor) -> torch.futures.Future[Tensor]:
    return dist.all_reduce(whole, async_op=True).get_future().then(lambda done: done.value()[0])


def _sum_used_rows(whole: Tensor, table: Tensor) -> torch.futures.Future[Tensor]:
    """Sum the bucket `whole` over the ranks, without sending the rows of `table` in it that are zero on all."""
    dist.all_reduce(used := table.amax(1).ne(0) | table.amin(1).ne(0), dist.ReduceOp.MAX)
    rows, start = used.nonzero().flatten(), int(table.storage_offset() - whole.storage_offset())
    if 2 * len(rows) > len(table):  # as when it is tied to a head
        return _sum_whole(whole)
    before, after = whole[:start], whole[start + table.numel() :]
    packed = torch.cat([before, table[rows].flatten(), after])

    def unpack(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()  # raises what the collective has raised
        first, middle, last = packed.split([len(before), len(rows) * table.shape[1], len(after)])
        before.copy_(first)
        table[rows] = middle.view(len(rows), table.shape[1])
        after.copy_(last)
        return whole

    return dist.all_reduce(packed, async_op=True).get_future().then(unpack)
