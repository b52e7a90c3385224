"""Tensors in, loss out. All losses also work with no process group."""

from isograd.losses.sigmoid import sigmoid_contrastive
from isograd.losses.softmax import softmax_contrastive

__all__ = ["sigmoid_contrastive", "softmax_contrastive"]
