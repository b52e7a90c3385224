"""A convolution over patches is a matrix product. For small ones, that spares a CPU the convolution's set-up."""

from functools import partial

from torch import Tensor, nn
from torch.nn.functional import linear

_LARGEST_SIDE = 8  # beyond it, which of the two is faster depends on the CPU


def quicken_patches(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Conv2d and _cuts_small_patches(module):
            module.forward = partial(_embed, module)  # type: ignore[method-assign]


def _cuts_small_patches(module: nn.Conv2d) -> bool:
    is_plain = module.groups == 1 and module.dilation == (1, 1) and module.padding in ((0, 0), "valid")
    reads_pixels = module.in_channels == 3
    return is_plain and reads_pixels and module.kernel_size == module.stride and max(module.stride) <= _LARGEST_SIDE


def _embed(module: nn.Conv2d, pixels: Tensor) -> Tensor:
    height, width = module.kernel_size
    patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
    return linear(patches, module.weight.flatten(1), module.bias).permute(0, 3, 1, 2)
