"""Which samples each step uses, and which of them each rank takes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from isograd.data.randomness import derive_key
from isograd.data.shuffling import Shuffle
from isograd.data.sources import Source
from isograd.errors import ConfigError

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Order:
    """A new permutation each epoch, evaluated only where it is asked for. Steps count from 1."""

    size: int
    batch_size: int
    seed: int
    block: int = 1
    shares: Sequence[tuple[int, float]] | None = None  # of a mixture: each source's size and weight

    def __post_init__(self) -> None:
        if self.batch_size > self.size:
            raise ConfigError(
                "train.batch_size",
                f"train.batch_size={self.batch_size} is more than the {self.size} training samples. Lower it.",
            )
        for number, ((size, _), count) in enumerate(zip(self.shares or (), self._drawn(1), strict=True), 1):
            if count > size:
                raise ConfigError(
                    "data.mix", f"Source {number} of data.mix has {size} samples, but its weight asks {count} a step."
                )

    @classmethod
    def of(cls, source: Source, batch_size: int, seed: int, block: int) -> "Order":
        return cls(len(source), batch_size, seed, block, getattr(source, "shares", None))

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch_size

    def samples(self, step: int) -> Indices:
        """The global batch of `step`."""
        return self.draw(step)[0]

    def draw(self, step: int) -> tuple[Indices, Indices]:
        """The global batch of `step`, and the epoch of each of its samples."""
        if self.shares:
            return self._draw_mixed(step)
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        positions = np.arange(place * self.batch_size, (place + 1) * self.batch_size)
        samples = Shuffle(self.size, self.block, self.batch_size, (self.seed, "order", epoch)).at(positions)
        return samples, np.full(self.batch_size, epoch)

    def _draw_mixed(self, step: int) -> tuple[Indices, Indices]:
        """Each source goes through its own epochs, at its own pace, and drops nothing."""
        sizes = [size for size, _ in self.shares or ()]
        samples, epochs, places = [], [], []
        spans = zip(
            sizes, itertools.accumulate(sizes, initial=0), self._drawn(step - 1), self._drawn(step), strict=False
        )
        for number, (size, offset, start, stop) in enumerate(spans):
            own_epochs, positions = np.divmod(np.arange(start, stop), size)
            for epoch in np.unique(own_epochs).tolist():
                shuffle = Shuffle(size, self.block, self.batch_size, (derive_key(self.seed, number), "order", epoch))
                samples.append(offset + shuffle.at(positions[own_epochs == epoch]))
            epochs.append(own_epochs)
            places.append((np.arange(stop - start) + 0.5) / max(1, stop - start))
        interleaved = np.argsort(np.concatenate(places), kind="stable")  # so that ranks have equal work
        return np.concatenate(samples)[interleaved], np.concatenate(epochs)[interleaved]

    def _drawn(self, steps: int) -> list[int]:
        """How many samples each source has given after `steps`. No count ever falls as `steps` grows."""
        weights = [Fraction(weight) for _, weight in self.shares or ()]
        left, counts = steps * self.batch_size, []
        for number, weight in enumerate(weights):
            counts.append(int(left * weight / sum(weights[number:]) + Fraction(1, 2)))
            left -= counts[-1]
        return counts


def share_of(samples: Indices, rank: int, world_size: int) -> Indices:
    """One rank's consecutive part. Parts differ by at most one sample, and may be empty."""
    each, extra = divmod(len(samples), world_size)
    start = rank * each + min(rank, extra)
    return samples[start : start + each + (rank < extra)]
