"""Sum or average a dictionary over ranks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from isograd.comm.groups import rank, route, world_size
from isograd.comm.objects import gather_objects

K = TypeVar("K")


@torch.no_grad()
def reduce_dict(
    values: Mapping[K, Any],
    op: Literal["sum", "mean"] = "mean",
    group_dst: int | None = None,
    group: ProcessGroup | None = None,
) -> dict[K, Any] | None:
    """Reduce tensors and numbers key by key, for every rank or for `group_dst` alone (others get None). Collective.

    Floating tensors keep their dtype. Integers and booleans give int64 sums and float64 means.
    Numbers stay numbers. Keys or shapes that differ by rank raise on every rank.
    """
    if op not in ("sum", "mean"):
        raise ValueError(f'op is {op!r}. Use "sum" or "mean".')
    size = world_size(group)
    if group_dst is not None and not 0 <= group_dst < size:
        raise ValueError(f"group_dst={group_dst} is not among the group's {size} ranks.")
    buckets = defaultdict(list)
    for key, kind in _agree(values, group).items():
        buckets[kind].append(key)

    reduced = {}
    for (device, dtype), keys in buckets.items():
        tensors = [torch.as_tensor(values[key], dtype=dtype) for key in keys]
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        if size > 1 and flat.numel() > 0:
            carrier, carried_on = route(device, group)
            sent = flat.to(carried_on)
            if group_dst is None:
                dist.all_reduce(sent, group=carrier)
            else:
                dist.reduce(sent, group=carrier, group_dst=group_dst)
            flat = sent.to(flat.device)
        if op == "mean":
            flat = (flat.double() if dtype == torch.int64 else flat) / size
        for key, tensor, part in zip(keys, tensors, flat.split([t.numel() for t in tensors]), strict=True):
            reduced[key] = _like(values[key], part.view(tensor.shape))
    return {key: reduced[key] for key in values} if group_dst in (None, rank(group)) else None


def _agree(values: Mapping[K, Any], group: ProcessGroup | None) -> dict[K, tuple[str, torch.dtype]]:
    """Each key's device type and the dtype to add in, in the first rank's order."""
    by_rank = gather_objects({key: _describe(value) for key, value in values.items()}, group)
    kinds = {}
    for number, other in enumerate(by_rank):
        if differing := other.keys() ^ by_rank[0].keys():
            raise KeyError(f"Ranks 0 and {number} differ in the keys {sorted(map(str, differing))}.")
    for key, (shape, device, dtype) in by_rank[0].items():
        for number, other in enumerate(by_rank):
            if other[key][2] is None:
                raise TypeError(f"{key!r} on rank {number} is neither a dense tensor nor a number.")
            if other[key][:2] != (shape, device):
                raise ValueError(f"{key!r} is {(shape, device)} on rank 0, but {other[key][:2]} on rank {number}.")
            dtype = torch.promote_types(dtype, other[key][2])  # a sum over no samples is often the integer 0
        exact = not (dtype.is_floating_point or dtype.is_complex)
        kinds[key] = (device, torch.int64 if exact else torch.promote_types(dtype, torch.float32))
    return kinds


def _describe(value: Any) -> tuple[tuple[int, ...], str, Any]:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return tuple(value.shape), value.device.type, value.dtype
    return (), "cpu", torch.int64 if isinstance(value, int) else torch.float64 if isinstance(value, float) else None


def _like(original: Any, result: Tensor) -> Any:
    if not isinstance(original, Tensor):
        return result.item()
    return result.to(original.dtype) if original.is_floating_point() else result
