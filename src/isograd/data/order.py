"""Which samples each step uses, and which of them each rank takes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isograd.data.randomness import Words, derive_key, scramble
from isograd.errors import ConfigError

_ROUNDS = 6
_MIN_HALF_BITS = 4  # narrower halves shuffle unevenly


@dataclass(frozen=True)
class Order:
    """A new permutation each epoch, evaluated only where it is asked for. Steps count from 1."""

    size: int
    batch_size: int
    seed: int

    def __post_init__(self) -> None:
        if self.batch_size > self.size:
            raise ConfigError(
                "train.batch_size",
                f"train.batch_size={self.batch_size} is more than the {self.size} training samples. Lower it.",
            )

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch_size

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch

    def samples(self, step: int) -> NDArray[np.int64]:
        """The global batch of `step`."""
        start = (step - 1) % self.steps_per_epoch * self.batch_size
        values = np.arange(start, start + self.batch_size, dtype=np.uint64)
        keys = [np.uint64(derive_key(self.seed, "order", self.epoch(step), n)) for n in range(_ROUNDS)]
        half_bits = max(_MIN_HALF_BITS, ((self.size - 1).bit_length() + 1) // 2)
        # Permuting a larger range again until a value lands inside the data is a permutation of the data.
        pending = np.arange(len(values))
        while len(pending):
            values[pending] = _feistel(values[pending], keys, half_bits)
            pending = pending[values[pending] >= self.size]
        return values.astype(np.int64)


def share_of(samples: NDArray[np.int64], rank: int, world_size: int) -> NDArray[np.int64]:
    """One rank's consecutive part. Parts differ by at most one sample, and may be empty."""
    each, extra = divmod(len(samples), world_size)
    start = rank * each + min(rank, extra)
    return samples[start : start + each + (rank < extra)]


def _feistel(values: Words, keys: list[np.uint64], half_bits: int) -> Words:
    mask = (1 << half_bits) - 1
    left, right = values >> half_bits, values & mask
    for key in keys:
        left, right = right, left ^ (scramble(right + key) & mask)
    return (left << half_bits) | right
