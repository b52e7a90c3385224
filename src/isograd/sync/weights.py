"""A training model's weights as a worker knows them: under plain names, with adapters merged."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from isograd.models.lora import is_adapter
from isograd.parallel.collecting import catalogue, collect, whole
from isograd.parallel.layout import Layout
from isograd.parallel.storage import named_tensors


class Outgoing:
    """Collective. With `keeps_slices`, each of the first `tp` ranks gets its own slice of a split weight."""

    def __init__(self, model: nn.Module, layout: Layout, dtype: torch.dtype | None, keeps_slices: bool) -> None:
        self._layout = layout
        self._keeps_slices = keeps_slices
        self._tensors = {name: tensor for name, tensor in named_tensors(model).items() if not is_adapter(name)}
        self._adapted = {f"{name}.weight": part for name, part in model.named_modules() if hasattr(part, "lora_A")}
        self._likes = {name: self._like(tensor, dtype) for name, tensor in self._tensors.items()}
        self.contents = {name: like for name, (_, like) in catalogue(self._likes, layout.stages).items()}

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        senders, device = self._layout.tp if self._keeps_slices else 1, next(iter(self._tensors.values())).device
        return collect(self._likes, self._layout.stages, self._gathered, senders, device)

    def _like(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        shape = list(tensor.shape)
        if (dim := self._kept_dim(tensor)) is not None:
            shape[dim] //= self._layout.tp
        return torch.empty(shape, dtype=dtype if dtype and tensor.is_floating_point() else tensor.dtype, device="meta")

    def _kept_dim(self, tensor: Tensor) -> int | None:
        if self._keeps_slices and isinstance(tensor, DTensor) and "tp" in (tensor.device_mesh.mesh_dim_names or ()):
            return getattr(tensor.placements[-1], "dim", None)
        return None

    @torch.no_grad()
    def _gathered(self, name: str) -> Tensor:
        tensor: Any = self._tensors[name]
        if self._kept_dim(tensor) is None:
            tensor = whole(tensor)
        else:
            *others, own = tensor.placements
            tensor = tensor.redistribute(placements=[*(Replicate() for _ in others), own]).to_local()
        if (layer := self._adapted.get(name)) is not None:
            tensor = tensor + _adapter_of(layer)
        return tensor.detach().to(self._likes[name].dtype)


def _adapter_of(layer: Any) -> Tensor:
    change = whole(layer.lora_B["default"].weight) @ whole(layer.lora_A["default"].weight)
    return (change.T if layer.fan_in_fan_out else change) * layer.scaling["default"]
