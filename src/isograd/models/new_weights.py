"""Values for the few parameters that are added to a pretrained model."""

from typing import Any

import torch
from torch import Tensor

from isograd.data.randomness import derive_key


def drawn_like(weight: Tensor, seed: int, name: str) -> Tensor:
    """As a new `nn.Linear` has it. The values depend on the seed and the name alone."""
    generator, bound = torch.Generator().manual_seed(derive_key(seed, name)), weight.shape[1] ** -0.5
    return torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)


def idle_pooler(model: Any, encoder: str) -> dict[str, Tensor]:
    """Zeros for a pooler that is not used, and that the files may therefore lack."""
    return {name: torch.zeros(p.shape) for name, p in model.named_parameters() if name.startswith(f"{encoder}.pooler.")}
