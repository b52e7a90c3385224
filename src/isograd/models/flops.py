"""The arithmetic that training asks of a model, by the usual count: matrix products, and no recomputation."""

from collections.abc import Iterable

from torch import nn


def flops_per_token(modules: Iterable[nn.Module], expert_share: float = 1.0) -> float:
    """Two for each weight forward, two for the inputs' gradients, and two for the weight's own."""
    weights = [(name, weight) for module in modules for name, weight in module.named_parameters() if weight.ndim > 1]
    backward = any(weight.requires_grad for _, weight in weights)
    return sum(
        2 * (1 + backward + weight.requires_grad) * weight.numel() * (expert_share if ".experts." in name else 1)
        for name, weight in weights
    )
