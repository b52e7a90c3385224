"""Gather Python objects, over gloo or through a shared disk. They are pickled, so trust the other ranks."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from isograd.comm.groups import barrier, is_main, object_group, rank, route, world_size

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


def gather_through_disk(value: T, folder: str | os.PathLike[str], group: ProcessGroup | None = None) -> list[T]:
    """`gather_objects` for large values, through a private folder made in `folder`, which all ranks see. Collective."""
    private = Path(_on_all_ranks(lambda: _make_private(folder) if is_main(group) else "", group)[0])
    files = [private / f"{number}.pickle" for number in range(world_size(group))]
    values: list[T] = []

    def write() -> None:
        with files[rank(group)].open("xb") as stream:
            pickle.dump(value, stream)

    def read() -> None:
        for file in files:
            with file.open("rb") as stream:
                values.append(pickle.load(stream))

    try:
        _on_all_ranks(write, group)
        _on_all_ranks(read, group)
    finally:
        files[rank(group)].unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # only the last rank finds it empty
            private.rmdir()
    barrier(group)
    return values


def _make_private(folder: str | os.PathLike[str]) -> str:
    Path(folder).mkdir(parents=True, exist_ok=True)
    return tempfile.mkdtemp(prefix="gather-", dir=Path(folder).absolute())


def _on_all_ranks(action: Callable[[], T], group: ProcessGroup | None) -> list[T]:
    """Every rank's result. If the action fails anywhere, every rank raises."""
    results, failure = [], None
    try:
        results = [action()]
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    outcomes = gather_objects((results, failure), group)
    for number, (_, failure) in enumerate(outcomes):
        if failure:
            raise RuntimeError(f"Gathering through disk failed on rank {number}: {failure}")
    return [results[0] for results, _ in outcomes]
