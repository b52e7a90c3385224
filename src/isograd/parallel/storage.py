"""Give memory to a model that was built without, and find this rank's part of a tensor."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Box = tuple[slice, ...]


def allocate(module: nn.Module, device: torch.device) -> None:
    """Put `module` on `device`. Parameters that had no memory hold garbage afterwards.

    Unlike `to_empty`, this keeps ties between weights, and the values of buffers.
    """
    for parameter in module.parameters():
        if parameter.is_meta:
            reallocate(parameter, device, parameter.dtype)
        elif not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(device)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device))


def reallocate(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Give the same object new, unfilled memory."""
    fresh = torch.empty_like(tensor, device=device, dtype=dtype)
    if isinstance(tensor, nn.Parameter):
        fresh = nn.Parameter(fresh, tensor.requires_grad and dtype.itemsize > 1)
    fresh.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, fresh)


def own_part(tensor: Tensor) -> tuple[Tensor, Box]:
    """This rank's memory of `tensor`, and where in the whole it lies."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), ()
    (chunk,) = tensor.__create_chunk_list__()  # how torch's distributed checkpoint asks
    box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return tensor.detach().to_local(), box  # type: ignore[attr-defined]


def names_by_tensor(module: nn.Module) -> dict[Tensor, list[str]]:
    """The parameters and persistent buffers. A tied weight has several names, and adapters change none."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(name.replace(".base_layer.", "."))
    return names


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Each of those once, under its first name."""
    return {names[0]: tensor for tensor, names in names_by_tensor(module).items()}
