"""Broadcast or copy any picklable structure, with its tensors handled as tensors."""

import io
import itertools
import pickle
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isograd.comm.groups import rank, route, world_size

T = TypeVar("T")
Device = torch.device | str | None

_ALIGNMENT = 16  # the widest dtype


class _Leaf(NamedTuple):
    device_type: str
    dtype: torch.dtype
    shape: torch.Size

    @property
    def size(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def copy_to_device(tree: T, device: Device = None, non_blocking: bool = False) -> T:
    """A deep copy whose tensors are detached copies on `device`, or where they were."""
    skeleton, tensors = _take_apart(tree)
    return _put_together(skeleton, [t.to(device or t.device, non_blocking=non_blocking, copy=True) for t in tensors])


def broadcast_tree(obj: Any, group_src: int = 0, group: ProcessGroup | None = None, device: Device = None) -> Any:
    """The sender's `obj` on every rank. Collective: two calls for the structure, and one per kind of device.

    Tensors land on the sender's kind of device, unless `device` is given. The sender gets `obj` itself,
    or with `device` a copy.
    """
    if not 0 <= group_src < world_size(group):
        raise ValueError(f"group_src={group_src} is not among the group's {world_size(group)} ranks.")
    sending = rank(group) == group_src
    if world_size(group) > 1:
        message: list[Any] = [None]
        tensors: list[Tensor] = []
        if sending:
            try:
                skeleton, tensors = _take_apart(obj)
                message = [(skeleton, [_Leaf(t.device.type, t.dtype, t.shape) for t in tensors])]
            except Exception as error:
                message = [f"Rank {group_src}'s value cannot be sent: {type(error).__name__}: {error}"]
        dist.broadcast_object_list(message, group=route("cpu", group)[0], group_src=group_src)
        if isinstance(message[0], str):
            raise TypeError(message[0])
        skeleton, leaves = message[0]
        received = _broadcast_leaves(leaves, tensors if sending else None, group_src, group)
        if not sending:
            return _put_together(
                skeleton,
                [view.to(device or leaf.device_type, copy=True) for view, leaf in zip(received, leaves, strict=True)],
            )
    return obj if device is None else copy_to_device(obj, device)


def _broadcast_leaves(
    leaves: list[_Leaf], tensors: list[Tensor] | None, group_src: int, group: ProcessGroup | None
) -> list[Tensor]:
    """Views, one for each leaf, of a buffer per kind of device."""
    views = {}
    for kind in sorted({leaf.device_type for leaf in leaves}):
        members = {number: leaf for number, leaf in enumerate(leaves) if leaf.device_type == kind}
        *starts, size = itertools.accumulate((m.size + -m.size % _ALIGNMENT for m in members.values()), initial=0)
        carrier, carried_on = route(kind, group)
        buffer = torch.zeros(size, dtype=torch.uint8, device=carried_on)
        for (number, leaf), start in zip(members.items(), starts, strict=True):
            views[number] = buffer[start : start + leaf.size].view(leaf.dtype).view(leaf.shape)
            if tensors is not None:
                views[number].copy_(tensors[number])
        if size > 0 and kind != "meta":
            dist.broadcast(buffer, group=carrier, group_src=group_src)
    return [views[number] for number in range(len(leaves))]


class _Splitter(pickle.Pickler):
    """Pickles all but the dense tensors, to which it reduces every other kind."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is Tensor and value.layout == torch.strided and not (value.requires_grad or value.is_quantized):
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is nn.Parameter:
            return nn.Parameter, (value.detach(), value.requires_grad)
        if type(value) is not Tensor or value.is_quantized:
            return NotImplemented
        if value.requires_grad:
            return _requiring_grad, (value.detach(),)
        if value.layout == torch.sparse_coo:
            value = value.coalesce()
            return _sparse, (value.layout, value.shape, value.indices(), value.values())
        if value.layout in (torch.sparse_csr, torch.sparse_bsr):
            return _sparse, (value.layout, value.shape, value.crow_indices(), value.col_indices(), value.values())
        return _sparse, (value.layout, value.shape, value.ccol_indices(), value.row_indices(), value.values())


def _requiring_grad(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_()


def _sparse(layout: torch.layout, shape: torch.Size, *parts: Any) -> Tensor:
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=True, check_invariants=False)
    return torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], shape, layout=layout, check_invariants=False)


def _take_apart(tree: Any) -> tuple[bytes, list[Tensor]]:
    splitter = _Splitter(file := io.BytesIO())
    splitter.dump(tree)
    return file.getvalue(), [tensor for _, tensor in splitter.tensors.values()]


def _put_together(skeleton: bytes, tensors: list[Tensor]) -> Any:
    class Joiner(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            return tensors[number]

    return Joiner(io.BytesIO(skeleton)).load()
