"""Answers as 64-bit integers: their sum is exact, the same in any order, and can be masked."""

import numpy as np
from numpy.typing import NDArray

from mmsub._util.arrays import Floats

Words = NDArray[np.uint64]

ONE = 2.0**26
# A sum of honest answers stays 32 times short of the end of the range.
LARGEST_TOTAL = 2.0**58 / ONE

_LIMB_UNITS = 2.0 ** np.arange(60, -41, -20)
LIMBS = len(_LIMB_UNITS)


def encode(values: list[Floats], *, sites: int) -> Words:
    """One site's arrays, then their checksum, which adds up to the checksum of the total."""
    scaled = np.concatenate([*(np.ravel(array) for array in values), [0.0]], dtype=np.float64)
    if not max(scaled.max(), -scaled.min()) <= LARGEST_TOTAL / sites:
        raise OverflowError("a value is not finite, or too large to sum")
    scaled *= ONE
    words = np.rint(scaled, out=scaled).astype(np.int64).view(np.uint64)
    words[-1] = _checksum(words[:-1], sites=1)
    return words


def decode(total: Words, *, sites: int) -> Floats:
    """Raises if the masks did not cancel, an answer is missing, or any one word was changed."""
    values = total[:-1].view(np.int64) / ONE
    largest = max(values.max(initial=0), -values.min(initial=0))
    if total[-1] != _checksum(total[:-1], sites=sites) or largest > LARGEST_TOTAL:
        raise OverflowError("the answers do not add up to a total")
    return values


def _checksum(words: Words, *, sites: int) -> int:
    """Each weight is odd, so that no change to a word vanishes modulo 2**64."""
    weights = np.arange(3, 2 * len(words) + 3, 2, dtype=np.uint64)
    return (int(weights @ words) + sites) % 2**64


def split_into_limbs(values: Floats) -> Floats:
    """Spread values of unknown size, from 1e-19 to 1e24, over `LIMBS` that each fit the range."""
    limbs = []
    for unit in _LIMB_UNITS[:-1]:
        limbs.append(np.rint(values / unit))
        values = values - limbs[-1] * unit
    return np.stack([*limbs, values / _LIMB_UNITS[-1]])


def join_limbs(limbs: Floats) -> Floats:
    return np.tensordot(_LIMB_UNITS, limbs, axes=1)
