"""The arithmetic and randomness of forward passes. Weights, gradients and the loss are float32 throughout."""

import torch

from isograd.errors import ConfigError


def choose_autocast(precision: str, device: torch.device) -> bool:
    """Whether forward passes run in bfloat16."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and device.type == "cuda" and not native:
        raise ConfigError("train.precision", "train.precision=bf16 needs a newer GPU than this. Use fp32.")
    # By default cuDNN rounds float32 convolutions to 10 bits, by a kernel that depends on the batch size.
    torch.backends.cudnn.allow_tf32 = False
    return precision == "bf16" or (precision == "auto" and native)


def seed_dropout(seed: int, device: torch.device) -> None:
    """Afresh for each pass, so that a replay draws the same masks and no random state is ever stored."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
