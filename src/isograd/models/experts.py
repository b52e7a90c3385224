"""Mixtures of experts: transformers' dispatch between ranks, and the router's loss over a global batch."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES

from isograd.errors import ConfigError
from isograd.parallel.layout import Layout

_DISPATCH, _STACK = "ep_dispatch_experts", "grouped_gemm"


def expert_modules(network: Any) -> list[Any]:
    plan = getattr(network.config, "base_model_ep_plan", None) or {}
    patterns = [pattern for pattern, style in plan.items() if style == _DISPATCH]
    return [module for name, module in network.named_modules() if any(fnmatchcase(name, one) for one in patterns)]


def split_experts(module: Any, layout: Layout) -> None:
    """Each rank keeps some experts, and tokens travel to them. Tensor-parallel ranks each send a part of theirs."""
    styles, count = ALL_PARALLEL_STYLES, module.num_experts
    for name in [name for name, _ in module.named_parameters(recurse=False)]:
        styles[_STACK].shard_param(module, name, layout.experts)
    assert layout.experts is not None
    assert module.num_experts * layout.experts.size() == count
    styles[_DISPATCH].install_forward(module, layout.experts, tp_mesh=layout.tensor, ep_implementation="all_to_all")


@dataclass(frozen=True)
class RouterLoss:
    """The Switch Transformer's: experts times the sum over them of their share of choices times their mean probability.

    Both are means over the layers and tokens of the global batch. So the choices are counted first, and each pass then
    adds a term that is linear in its own probabilities.
    """

    coefficient: float
    experts: int
    top_k: int

    def usage(self, logits: Sequence[Tensor], real: Tensor) -> Tensor:
        """[2, experts]: the choices, and the summed probabilities, of the `real` tokens in all the given layers."""
        usage = real.new_zeros(2, self.experts, dtype=torch.float64)
        for of_layer in logits:
            probabilities, weights = of_layer.float().softmax(-1), real.reshape(-1, 1).double()
            chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self.top_k).indices, 1.0)
            usage = usage + (torch.stack([chosen, probabilities]) * weights).sum(1)
        return usage

    def share(self, usage: Tensor, total: Tensor) -> Tensor:
        """What `usage` adds to the loss, before the coefficient. `total` is that of the global batch."""
        return self.experts * (total[0] * usage[1]).sum() / (total[0].sum() / self.top_k) ** 2


def router_loss(model: Any) -> RouterLoss | None:
    """None unless the model's config switches it on."""
    text = model.config.get_text_config()
    if not getattr(text, "output_router_logits", False):
        return None
    experts = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", 0)
    own = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
    if own and experts and hasattr(text, "router_aux_loss_coef"):
        loss = RouterLoss(text.router_aux_loss_coef, experts, text.num_experts_per_tok)
        logits = torch.randn(2, 5, experts, generator=torch.Generator().manual_seed(0)).unbind()
        usage = loss.usage(logits, torch.ones(5))
        if abs(loss.share(usage, usage) - own(logits, experts, loss.top_k)) < 1e-4:
            return loss
    raise ConfigError(
        "model.overrides",
        "This model's router loss is of an unknown kind. Add +model.overrides.output_router_logits=false.",
    )
