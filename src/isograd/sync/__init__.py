"""Weights to running inference workers, and replies from them."""

from isograd.sync.publisher import Publisher

__all__ = ["Publisher"]
