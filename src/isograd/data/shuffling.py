"""One epoch's permutation, as a function of the position. A large source's takes no memory."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isograd.data.randomness import Words, derive_key, scramble

_ROUNDS = 6
_HELD_WHOLE = 2**16  # a small source's steps are quick, and would notice the time
_MIN_HALF_BITS = 4  # narrower halves shuffle unevenly
_MIN_OPEN_BLOCKS, _MIN_BATCHES_APART = 4096, 4


@dataclass(frozen=True)
class Shuffle:
    """A small source is shuffled in full. A large one is cut into blocks of about `block` neighbours.

    Thousands of blocks are open at a time, and give a sample each in turn. So no two samples of a batch come from one
    block, even of sorted data. As their number is a multiple of the batch size, a block stays with one place in the
    batch, and so with one rank, which reads it from front to back.
    """

    size: int
    block: int
    batch_size: int
    key: tuple[int | str, ...]

    def at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        open_blocks = self.batch_size * max(_MIN_BATCHES_APART, -(-_MIN_OPEN_BLOCKS // self.batch_size))
        blocks = self.size // (self.block * self.batch_size) * self.batch_size
        if self.block == 1 or blocks < open_blocks:
            if self.size <= _HELD_WHOLE:
                return _whole_permutation(self.size, self.key)[positions]
            return _permute(positions, self.size, self.key)

        length, extra = divmod(self.size, blocks)
        # The last round takes the blocks that are left over, which alone would be too few.
        last_round, regular = blocks // open_blocks - 1, positions < blocks * length
        rounds = np.minimum(positions[regular] // (open_blocks * length), last_round)
        width = np.where(rounds == last_round, blocks - last_round * open_blocks, open_blocks)
        turn, slot = np.divmod(positions[regular] - rounds * open_blocks * length, width)
        # In Python's integers, as the products below may pass 64 bits.
        chosen, depth = np.empty(len(positions), object), np.full_like(positions, length)
        chosen[regular], depth[regular] = _permute(rounds * open_blocks + slot, blocks, self.key), turn
        # `extra` evenly spread blocks have one sample more. Those samples end the epoch.
        longer = _permute(positions[~regular] - blocks * length, max(1, extra), (*self.key, "extra")).astype(object)
        chosen[~regular] = -(-(longer + 1) * blocks // max(1, extra)) - 1
        # Blocks start elsewhere in each epoch, so that their samples get new partners.
        shift = derive_key(*self.key, "shift") % self.size
        return ((chosen * length + chosen * extra // blocks + depth + shift) % self.size).astype(np.int64)


@functools.lru_cache(maxsize=16)
def _whole_permutation(size: int, key: tuple[int | str, ...]) -> NDArray[np.int64]:
    return _permute(np.arange(size), size, key)


def _permute(positions: NDArray[np.int64], size: int, key: tuple[int | str, ...]) -> NDArray[np.int64]:
    values = positions.astype(np.uint64)
    keys = [np.uint64(derive_key(*key, number)) for number in range(_ROUNDS)]
    half_bits = max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    # Permuting a larger range again until a value lands inside the data is a permutation of the data.
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], keys, half_bits)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(values: Words, keys: list[np.uint64], half_bits: int) -> Words:
    mask = (1 << half_bits) - 1
    left, right = values >> half_bits, values & mask
    for key in keys:
        left, right = right, left ^ (scramble(right + key) & mask)
    return (left << half_bits) | right
