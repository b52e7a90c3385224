"""From an encoder's output to one vector for each input. Exports carry this file, so it imports only torch."""

from typing import Any

import torch
from torch import Tensor


def pool(output: Any, mode: str, mask: Tensor | None = None) -> Tensor:
    """`mask` is 1 at the positions that count."""
    if mode == "pooler":
        if getattr(output, "pooler_output", None) is None:
            raise ValueError("The encoder has no pooler.")
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    if mask is None:
        mask = torch.ones(states.shape[:2], dtype=torch.long, device=states.device)
    if mode == "mean":
        return (states.float() * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -torch.inf).max(dim=1).values
    place = mask.argmax(dim=1) if mode == "cls" else mask.shape[1] - 1 - mask.flip(1).argmax(dim=1)
    return states.gather(1, place[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
