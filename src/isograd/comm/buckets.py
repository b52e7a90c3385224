"""Send many tensors in few collectives."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

DEFAULT_LIMIT = 2**25


@dataclass
class Bucket:
    """Tensors of one dtype on one device, or a single sparse one. Packed, they lie end to end."""

    names: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    nbytes: int = 0

    def pack(self, buffer: Tensor | None = None) -> Tensor:
        """A flat copy, at the start of the bytes `buffer` if one is given."""
        out = None if buffer is None else buffer[: self.nbytes].view(self.tensors[0].dtype)
        return torch.cat([tensor.detach().reshape(-1) for tensor in self.tensors], out=out)

    def views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([tensor.numel() for tensor in self.tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, self.tensors, strict=True)]

    @torch.no_grad()
    def unpack(self, flat: Tensor) -> None:
        for tensor, view in zip(self.tensors, self.views(flat), strict=True):
            tensor.copy_(view)


def in_buckets(
    tensors: Iterable[Tensor | tuple[Any, Tensor]],
    limit: int = DEFAULT_LIMIT,
    *,
    split: bool = True,
    key: Callable[[Tensor], Hashable] = lambda tensor: None,
) -> Iterator[Bucket]:
    """Group tensors, or pairs of a name and a tensor, by dtype, device and `key`, up to `limit` bytes.

    Lazy: one bucket of each kind is open at a time. A larger tensor is cut into views, or without `split` goes alone.
    The buckets depend on shapes and dtypes only, so ranks with like tensors get like buckets.
    """
    if limit < 1:
        raise ValueError(f"limit is {limit}. Give a number of bytes.")
    filling: dict[Hashable, Bucket] = {}
    for number, item in enumerate(tensors):
        name, whole = (number, item) if isinstance(item, Tensor) else item
        if whole.layout != torch.strided:
            yield Bucket([name], [whole])
            continue
        kind = whole.dtype, whole.device, key(whole)
        for tensor in _pieces(whole.detach(), limit) if split and whole.nbytes > limit else (whole,):
            if kind in filling and filling[kind].nbytes + tensor.nbytes > limit:
                yield filling.pop(kind)
            bucket = filling.get(kind) or filling.setdefault(kind, Bucket())
            bucket.names.append(name)
            bucket.tensors.append(tensor)
            bucket.nbytes += tensor.nbytes
            if bucket.nbytes >= limit:
                yield filling.pop(kind)
    yield from filling.values()


class Buffers:
    """Two for each device, taken in turn. The caller must be done with one before it asks for the one after next."""

    def __init__(self) -> None:
        self._held: dict[torch.device, list[Tensor]] = {}

    def pack(self, bucket: Bucket) -> Tensor:
        device = bucket.tensors[0].device
        held = self._held.setdefault(device, [torch.empty(0, dtype=torch.uint8, device=device)] * 2)
        held.reverse()
        if len(held[0]) < bucket.nbytes:
            held[0] = torch.empty(bucket.nbytes, dtype=torch.uint8, device=device)
        return bucket.pack(held[0])


def coalesced(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any], limit: int = DEFAULT_LIMIT) -> None:
    """Run an in-place `collective` on each packed bucket, and copy the results back. A sparse tensor is given as it is.

    If `collective` returns a handle, as under `async_op=True`, the next bucket is packed while it runs.
    """
    buffers = Buffers()
    in_flight: tuple[Any, Bucket | None, Tensor] | None = None

    def finish(work: Any, packed: Bucket | None, flat: Tensor) -> None:
        if hasattr(work, "wait"):
            work.wait()
        if packed:
            packed.unpack(flat)

    for bucket in in_buckets(tensors, limit):
        first = bucket.tensors[0].detach()
        if first.layout != torch.strided:
            packed, flat = None, bucket.tensors[0]
        elif bucket.nbytes == 0:
            continue
        elif len(bucket.tensors) == 1 and first.is_contiguous():
            packed, flat = None, first.view(-1)
        else:
            packed, flat = bucket, buffers.pack(bucket)
        earlier, in_flight = in_flight, (collective(flat), packed, flat)
        if earlier:
            finish(*earlier)
    if in_flight:
        finish(*in_flight)


def _pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Along the leading dimensions, so that they are views whatever the strides."""
    if tensor.nbytes <= limit or tensor.ndim == 0:
        yield tensor
    elif rows := limit // tensor[0].nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from _pieces(row, limit)
