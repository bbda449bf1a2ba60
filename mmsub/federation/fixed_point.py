"""Answers as 64-bit integers: their sum is exact, the same in any order, and can be masked."""

import numpy as np
from numpy.typing import NDArray

from mmsub._util.arrays import Floats

Words = NDArray[np.uint64]

ONE = 2.0**26
# A sum of honest answers stays 32 times short of the end of the range.
LARGEST_TOTAL = 2.0**58 / ONE
_HALVED_ONE = 2.0**28
# Short of 2**31 steps by more than the rounding of any number of sites.
LARGEST_HALVED = 7.99

# Words that stay in a processor's cache.
_BLOCK = 1 << 15
_ODD = np.arange(3, 2 * _BLOCK + 3, 2, dtype=np.uint64)

_LIMB_UNITS = 2.0 ** np.arange(60, -41, -20)
LIMBS = len(_LIMB_UNITS)


def word_count(size: int, *, halved: int = 0) -> int:
    """The words of an answer of `size` numbers, of which the first `halved` take half a word."""
    return size - halved // 2 + 1


def encode(values: list[Floats], *, sites: int, halved: int = 0) -> Words:
    """One site's arrays, then their checksum, which adds up to the checksum of the total.

    With `halved`, the first array has that many numbers, and each word holds two. Their total is
    right only if it lies within `LARGEST_HALVED`, which whoever asks for it has to check.
    """
    values = [np.ravel(array) for array in values]
    words = np.empty(word_count(sum(map(len, values)), halved=halved), np.int64)
    start = halved - halved // 2
    if halved:
        low, high = np.split(values.pop(0), [start])
        for at in range(0, start, _BLOCK):
            block = words[at : min(at + _BLOCK, start)]
            block[:] = _whole(low[at : at + _BLOCK], _HALVED_ONE, sites)
            # Adding, unlike setting bits, keeps the sum of the words linear in both halves.
            upper = _whole(high[at : at + _BLOCK], _HALVED_ONE, sites).astype(np.int64)
            block[: len(upper)] += upper << 32
    rest = np.concatenate([*values, [0.0]], dtype=np.float64)
    words[start:] = _whole(rest, ONE, sites)
    unsigned = words.view(np.uint64)
    unsigned[-1] = _checksum(unsigned[:-1], sites=1)
    return unsigned


def _whole(values: Floats, one: float, sites: int) -> Floats:
    if not max(values.max(initial=0), -values.min(initial=0)) <= LARGEST_TOTAL / sites:
        raise OverflowError("a value is not finite, or too large to sum")
    scaled = values * one
    return np.rint(scaled, out=scaled)


def decode(total: Words, *, sites: int, halved: int = 0) -> Floats:
    """The numbers after those that are `halved`.

    Raises if the masks did not cancel, an answer is missing, or any one word was changed.
    """
    values = total[halved - halved // 2 : -1].view(np.int64) / ONE
    largest = max(values.max(initial=0), -values.min(initial=0))
    if total[-1] != _checksum(total[:-1], sites=sites) or largest > LARGEST_TOTAL:
        raise OverflowError("the answers do not add up to a total")
    return values


def decode_halved(total: Words, halved: int) -> Floats:
    """The first `halved` numbers, in float32."""
    values, count = np.empty(halved, np.float32), halved - halved // 2
    low, high = np.split(values, [count])
    for at in range(0, count, _BLOCK):
        block = total[at : min(at + _BLOCK, count)].view(np.int64)
        low[at : at + _BLOCK] = block.astype(np.int32)
        # A negative lower half has borrowed one from the upper.
        upper = high[at : at + _BLOCK]
        upper[:] = ((block[: len(upper)] + (1 << 31)) >> 32).astype(np.int32)
    values /= _HALVED_ONE
    return values


def _checksum(words: Words, *, sites: int) -> int:
    """Word i weighs 2i + 3. Each weight is odd, so no change to a word vanishes modulo 2**64."""
    checksum = sites
    for at in range(0, len(words), _BLOCK):
        block = words[at : at + _BLOCK]
        checksum += int(_ODD[: len(block)] @ block) + (2 * at * int(block.sum()) if at else 0)
    return checksum % 2**64


def split_into_limbs(values: Floats) -> Floats:
    """Spread values of unknown size, from 1e-19 to 1e24, over `LIMBS` that each fit the range."""
    limbs = []
    for unit in _LIMB_UNITS[:-1]:
        limbs.append(np.rint(values / unit))
        values = values - limbs[-1] * unit
    return np.stack([*limbs, values / _LIMB_UNITS[-1]])


def join_limbs(limbs: Floats) -> Floats:
    return np.tensordot(_LIMB_UNITS, limbs, axes=1)
