"""Each half of a CLIP as a module of its own, from inputs to unit-length embeddings.

They share their submodules with the whole model, which keeps the parameter names.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from isograd.models.clip import Clip


class ImageTower(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, clip: Clip) -> None:
        super().__init__()
        self.encoder = clip.model.vision_model
        self.projection = clip.model.visual_projection
        self.blocks = list(self.encoder.encoder.layers)
        processor = clip.image_processor
        unit = 1 / processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1) * unit, persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1) * unit, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """`pixels` are bytes, [n, 3, side, side]."""
        pooled = self.encoder(pixel_values=(pixels - self.mean).div_(self.std)).pooler_output
        return normalize(self.projection(pooled).float())


class TextTower(nn.Module):
    def __init__(self, clip: Clip) -> None:
        super().__init__()
        self.encoder = clip.model.text_model
        self.projection = clip.model.text_projection
        self.blocks = list(self.encoder.encoder.layers)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        pooled = self.encoder(input_ids=input_ids.contiguous(), attention_mask=attention_mask).pooler_output
        return normalize(self.projection(pooled).float())
