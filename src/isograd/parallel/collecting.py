"""Put sharded tensors together again, one at a time."""

from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from isograd.comm.groups import is_main, rank
from isograd.comm.objects import gather_objects


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Collective if it is."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def catalogue(tensors: Mapping[str, Tensor], stages: ProcessGroup | None) -> dict[str, tuple[int, Tensor]]:
    """For the names of all stages: the first that holds each, and a tensor of its shape with no memory. Collective."""
    own = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    found: dict[str, tuple[int, Tensor]] = {}
    for stage, held in enumerate([own] if stages is None else gather_objects(own, stages)):
        for name, (shape, dtype) in held.items():
            found.setdefault(name, (stage, torch.empty(shape, dtype=dtype, device="meta")))
    return found


def collect(tensors: Mapping[str, Tensor], stages: ProcessGroup | None) -> Iterator[tuple[str, Tensor]]:
    """On rank 0, the tensors of all stages, whole. Collective: the other ranks get none, but must run it to its end."""
    own_stage = 0 if stages is None else rank(stages)
    sends = stages is not None and 0 in dist.get_process_group_ranks(stages)
    for name, (stage, like) in catalogue(tensors, stages).items():
        if stage == own_stage:
            tensor = whole(tensors[name])
            if is_main():
                yield name, tensor
            elif sends:
                dist.send(tensor.contiguous(), group=stages, group_dst=0)
        elif is_main():
            tensor = torch.empty_like(like, device=next(iter(tensors.values())).device)
            dist.recv(tensor, group=stages, group_src=stage)
            yield name, tensor
