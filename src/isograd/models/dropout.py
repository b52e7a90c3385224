"""On a CPU, drawing dropout's masks takes an eighth of a small encoder's step. This draws four entries at a time."""

from functools import partial

import torch
from torch import Tensor, nn

_LEVELS = 2**16


def quicken_dropout(model: nn.Module) -> None:
    """Rates are rounded to one part in 65,536, and the scale follows."""
    for module in model.modules():
        if type(module) is nn.Dropout and 0 < round(module.p * _LEVELS) < _LEVELS:
            module.forward = partial(_drop, module)  # type: ignore[method-assign]


def _drop(module: nn.Dropout, values: Tensor) -> Tensor:
    if not module.training:
        return values
    dropped, count = round(module.p * _LEVELS), values.numel()
    words = values.new_empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None)
    keeps = words.view(torch.int16)[:count].view(values.shape) >= dropped - _LEVELS // 2
    return values * keeps.to(values.dtype).mul_(_LEVELS / (_LEVELS - dropped))
