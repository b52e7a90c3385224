"""What "the same gradient" means."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

ENTRY_TOLERANCE = 1e-5  # of the largest entry of the whole plain gradient
TENSOR_TOLERANCE = 1e-3  # of each tensor's own norm, which catches a wrong tensor that is small
NORM_TOLERANCE = 1e-4  # of the norm that clipping uses
ROUNDING_FLOOR = 1e-6  # per entry, of that largest entry: an attention key's bias has a true gradient of 0


@dataclass(frozen=True)
class Comparison:
    entry_error: float
    entry_parameter: str
    tensor_error: float
    tensor_parameter: str

    @property
    def same(self) -> bool:
        return self.entry_error <= ENTRY_TOLERANCE and self.tensor_error <= TENSOR_TOLERANCE


def compare_gradients(fast: Mapping[str, Tensor], plain: Mapping[str, Tensor]) -> Comparison:
    """The worst differences. A gradient that is missing or not finite differs infinitely."""
    largest = max(grad.abs().max().item() for grad in plain.values()) or 1.0
    entry_errors, tensor_errors = {}, {}
    for name in sorted(fast.keys() | plain.keys()):
        if not all(name in side and side[name].isfinite().all() for side in (fast, plain)):
            return Comparison(math.inf, name, math.inf, name)
        expected = plain[name].double()
        difference = fast[name].double() - expected
        floor = ROUNDING_FLOOR * largest * math.sqrt(expected.numel())
        entry_errors[name] = difference.abs().max().item() / largest
        tensor_errors[name] = difference.norm().item() / max(expected.norm().item(), floor / TENSOR_TOLERANCE)
    worst_entry = max(entry_errors, key=entry_errors.__getitem__)
    worst_tensor = max(tensor_errors, key=tensor_errors.__getitem__)
    return Comparison(entry_errors[worst_entry], worst_entry, tensor_errors[worst_tensor], worst_tensor)
