"""Random numbers as pure functions of a key, so that nothing has a state to save or a rank to depend on."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[Any]  # uint64, whose arithmetic wraps around


def derive_key(*parts: int | str) -> int:
    """63 bits that depend on all of `parts`, the same in every process and release."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


def scramble(values: Words) -> Words:
    """A bijection in which every output bit depends on every input bit (SplitMix64's finaliser)."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


def uniform_draws(key: int, samples: NDArray[np.int64], count: int) -> NDArray[np.float64]:
    """[samples, count] numbers in [0, 1). A sample's row does not depend on the other samples."""
    streams = scramble(samples.astype(np.uint64) + np.uint64(key))
    bits = scramble(streams[:, None] + np.arange(count, dtype=np.uint64))
    return (bits >> 11) * 2.0**-53
