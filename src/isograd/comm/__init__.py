"""Collectives for any training loop. All of them also work with no process group."""

from isograd.comm.gathering import GatherLayer, gather, gather_with_grad

__all__ = ["GatherLayer", "gather", "gather_with_grad"]
