"""On AMD's CPUs with AVX-512, a matrix product is up to twice as fast when torch computes it as a convolution."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import conv2d, linear

_LEAST_ROWS, _LEAST_PRODUCTS = 96, 2**24  # below either, rearranging the weight costs more than is gained


def convolutions_are_quicker() -> bool:
    """By the kind of CPU. A timed trial could choose otherwise on a resume, and so change the rounding."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def quicken_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_project, module)  # type: ignore[method-assign]


def _project(module: nn.Linear, values: Tensor) -> Tensor:
    weight, rows = module.weight, values.numel() // module.in_features
    if rows < _LEAST_ROWS or rows * weight.numel() < _LEAST_PRODUCTS or isinstance(weight, DTensor):
        return linear(values, weight, module.bias)
    line = values.reshape(1, 1, rows, -1).permute(0, 3, 1, 2)
    # Dilating one pixel changes nothing. Without it, torch goes back to a matrix product on one thread.
    projected = conv2d(line, weight[..., None, None], dilation=2)
    if module.bias is not None:  # the convolution would keep one running sum for its gradient
        projected += module.bias[:, None, None]
    return projected.permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)
