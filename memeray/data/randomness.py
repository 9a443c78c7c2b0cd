"""Randomness as a function of the seed, the epoch and the row, and so of nothing else.

A generator's state would depend on which worker drew what, and on where a run resumed.
"""

import hashlib
from collections.abc import Iterable

import numpy as np


def hash_text(texts: Iterable[str]) -> np.ndarray:
    """One uint64 for each text."""
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, dtype="<u8").copy()


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def row_seeds(row_hashes: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """One uint64 for each row. Sorting by them shuffles the rows."""
    return _mix(row_hashes ^ hash_text([f"{seed}/{epoch}"]))


def uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """[rows, count] numbers in [0, 1), each row's from its own seed."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (_mix(seeds[:, None] + steps) >> np.uint64(40)).astype(np.float32) / 2**24


def random_part(seed: np.ndarray, count: int, share: float) -> np.ndarray:
    """That share of `range(count)`, but at least one, in order. Its draws are not those of `uniform(seed)`."""
    draws = uniform(_mix(seed.reshape(1)), count)[0]
    return np.sort(np.argsort(draws, kind="stable")[: max(1, round(share * count))])
