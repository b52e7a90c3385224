"""Readers, order, transforms and micro-batching."""

from isograd.data.digits import read_digits
from isograd.data.fashion_mnist import read_fashion_mnist
from isograd.data.files import read_files
from isograd.data.rollouts import Rollouts
from isograd.data.sources import BadSample, PairSource, Splits, TextPairSource
from isograd.data.successors import read_successors, starts_with_answer
from isograd.data.videos import read_drifting_squares
from isograd.data.wordnet import read_wordnet

__all__ = [
    "BadSample", "PairSource", "Rollouts", "Splits", "TextPairSource", "read_digits", "read_drifting_squares",
    "read_fashion_mnist", "read_files", "read_successors", "read_wordnet", "starts_with_answer",
]  # fmt: skip
