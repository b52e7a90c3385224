"""Each half of a model as a module of its own, from inputs to unit-length embeddings.

They share their submodules with the whole model, which keeps the parameter names.
"""

import inspect
from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.functional import normalize

from isograd.data.transforms import pixel_statistics
from isograd.models.pooled_layer import pooled_text, shorten_last_layer
from isograd.models.pooling import pool

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Tower(nn.Module):
    def __init__(self, encoder: nn.Module, projection: nn.Module | None, pooling: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.projection = nn.Identity() if projection is None else projection
        self.pooling = pooling
        self.blocks = list(blocks_of(encoder))
        self._is_shortened = False

    def shorten(self) -> None:
        """Spare the work that pooling would throw away."""
        self._is_shortened = self.pooling == "pooler" and shorten_last_layer(self.encoder)

    @property
    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def train(self, mode: bool = True) -> Self:
        """Batch statistics would depend on the layout, and a frozen tower has no use for dropout."""
        super().train(mode and not self.is_frozen)
        for module in self.modules():
            if isinstance(module, BATCH_NORMS):
                module.eval()
        return self

    def _embed(self, output: Any, mask: Tensor | None = None) -> Tensor:
        return normalize(self.projection(pool(output, self.pooling, mask)).float())


class ImageTower(Tower):
    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, pooling: str, processor: Any) -> None:
        super().__init__(model.vision_model, getattr(model, "visual_projection", None), pooling)
        for name, values in zip(("mean", "std"), pixel_statistics(processor), strict=True):
            self.register_buffer(name, values, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """`pixels` are bytes, [n, 3, side, side]."""
        options = {"pooled_at": 0} if self._is_shortened else {}
        return self._embed(self.encoder(pixel_values=(pixels - self.mean).div_(self.std), **options))


class TextTower(Tower):
    def __init__(self, model: Any, pooling: str) -> None:
        super().__init__(model.text_model, getattr(model, "text_projection", None), pooling)
        self._options = (
            {"use_cache": False} if "use_cache" in inspect.signature(self.encoder.forward).parameters else {}
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, pooled: Tensor | None = None) -> Tensor:
        """`pooled` marks the positions to pool, if those are not all that are attended to."""
        if self._is_shortened and attention_mask is None:
            return normalize(self.projection(pooled_text(self.encoder, input_ids.contiguous())).float())
        output = self.encoder(input_ids=input_ids.contiguous(), attention_mask=attention_mask, **self._options)
        return self._embed(output, attention_mask if pooled is None else pooled)


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers: the members of the outermost module lists."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield from [child] if any(True for _ in child.parameters()) else []
        else:
            yield from blocks_of(child)
