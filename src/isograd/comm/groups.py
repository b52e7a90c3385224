"""This process's place in a group. With no process group it is rank 0 of 1."""

from typing import TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

T = TypeVar("T")


def rank(group: ProcessGroup | None = None) -> int:
    return _as_member(dist.get_rank(group)) if dist.is_initialized() else 0


def world_size(group: ProcessGroup | None = None) -> int:
    return _as_member(dist.get_world_size(group)) if dist.is_initialized() else 1


def gather_objects(value: T, group: ProcessGroup | None = None) -> list[T]:
    """Every rank's picklable `value`, by rank. Collective."""
    values = [value] * world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def _as_member(answer: int) -> int:
    if answer < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not in the given group. Call this on its members only.")
    return answer
