"""Readers, order, transforms and micro-batching."""

from isograd.data.digits import read_digits
from isograd.data.fashion_mnist import read_fashion_mnist
from isograd.data.files import read_files
from isograd.data.sources import PairSource, Splits

__all__ = ["PairSource", "Splits", "read_digits", "read_fashion_mnist", "read_files"]
