"""Gather and exchange Python objects, over gloo. They are pickled, so trust the other ranks."""

import pickle
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from isograd.comm.groups import object_group, rank, route, world_size

T = TypeVar("T")


def gather_objects(value: T, group: ProcessGroup | None = None) -> list[T]:
    """Every rank's picklable `value`, by rank. Collective."""
    values = [value] * world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group=route("cpu", group)[0])
    return values


def exchange_objects(outgoing: Sequence[T]) -> list[T]:
    """Send each rank its item of `outgoing`, and return what each has sent to this one. Collective."""
    if len(outgoing) == 1:
        return list(outgoing)
    parcels = [b"" if number == rank() else pickle.dumps(item) for number, item in enumerate(outgoing)]
    sizes = torch.tensor([len(parcel) for parcel in parcels])
    dist.all_to_all_single(incoming := torch.empty_like(sizes), sizes, group=object_group())
    received = torch.empty(int(incoming.sum()), dtype=torch.uint8)
    sent = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
    dist.all_to_all_single(received, sent, incoming.tolist(), sizes.tolist(), group=object_group())
    return [
        pickle.loads(part.numpy().data) if len(part) else outgoing[rank()] for part in received.split(incoming.tolist())
    ]


def gather_strings(strings: Iterable[str], group: ProcessGroup | None = None) -> list[str]:
    """Every rank's strings in one list, in the order in which `gather` joins their rows. Collective."""
    return [string for of_rank in gather_objects(list(strings), group) for string in of_rank]
