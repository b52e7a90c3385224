"""Put sharded tensors together again, one at a time."""

from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from isograd.comm.groups import rank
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


def collect(
    tensors: Mapping[str, Tensor],
    stages: ProcessGroup | None,
    gather: Callable[[str], Tensor] | None = None,
    receivers: int = 1,
    device: torch.device | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """On the first ranks, the tensors of all stages, whole. Collective: the others get none, but must run it through.

    With `gather` and `device`, `tensors` only show the shapes and dtypes of what that gives.
    """
    own_stage, receives = 0 if stages is None else rank(stages), rank() < receivers
    sends = stages is not None and dist.get_process_group_ranks(stages)[0] < receivers
    for name, (stage, like) in catalogue(tensors, stages).items():
        if stage == own_stage:
            tensor = gather(name) if gather else whole(tensors[name])
            if receives:
                yield name, tensor
            elif sends:
                dist.send(tensor.contiguous(), group=stages, group_dst=0)
        elif receives:
            tensor = torch.empty_like(like, device=device or next(iter(tensors.values())).device)
            dist.recv(tensor, group=stages, group_src=stage)
            yield name, tensor
