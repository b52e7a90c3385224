"""Tensors in, loss out. All losses also work with no process group."""

from isograd.losses.softmax import softmax_contrastive

__all__ = ["softmax_contrastive"]
