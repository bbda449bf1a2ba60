"""Answers as 64-bit integers: their sum is exact, the same in any order, and can be masked."""

import numpy as np
from numpy.typing import NDArray

from mmsub._util.arrays import Floats
from mmsub._util.parallel import BLOCK_BYTES, in_blocks

Words = NDArray[np.uint64]

ONE = 2.0**26
# A sum of honest answers stays 32 times short of the end of the range.
LARGEST_TOTAL = 2.0**58 / ONE
_HALVED_ONE = 2.0**28
# Short of 2**31 steps by more than the rounding of any number of sites.
LARGEST_HALVED = 7.99
_LOWER_SIGN = 1 << 31
_ODD = np.arange(3, BLOCK_BYTES // 4 + 3, 2, dtype=np.uint64)

_LIMB_UNITS = 2.0 ** np.arange(60, -41, -20)
LIMBS = len(_LIMB_UNITS)


def word_count(size: int, *, halved: int = 0) -> int:
    """The words of an answer of `size` numbers, of which the first `halved` take half a word."""
    return size - halved // 2 + 1


def encode(values: list[Floats], *, sites: int, halved: int = 0) -> Words:
    """One site's arrays, then their checksum, which adds up to the checksum of the total.

    With `halved`, the first array has that many numbers, and each word holds two. Their total is
    right only if the sites' largest magnitudes add up to `LARGEST_HALVED` at most, which whoever
    asks for it has to check.
    """
    values = [np.ravel(array) for array in values]
    words = np.empty(word_count(sum(map(len, values)), halved=halved), np.uint64)
    pairs, rest = words[: halved - halved // 2], words[halved - halved // 2 :]
    first = values.pop(0) if halved else np.empty(0)
    # The zero keeps the checksum's place.
    others = np.concatenate([*values, [0.0]], dtype=np.float64)

    def pair_up(block: slice) -> None:
        own, packed = first[2 * block.start : 2 * block.stop], pairs[block]
        if _largest(own, sites) > LARGEST_HALVED:
            own = own.clip(-LARGEST_HALVED, LARGEST_HALVED)
        packed[-1] = 0
        packed.view("<i4")[: len(own)] = _whole(own, _HALVED_ONE)
        # A negative lower half borrows one from the upper, so that words add up in both halves.
        packed ^= _LOWER_SIGN
        packed -= _LOWER_SIGN

    def fix(block: slice) -> None:
        _largest(others[block], sites)
        rest.view(np.int64)[block] = _whole(others[block], ONE)

    in_blocks(pair_up, pairs)
    in_blocks(fix, rest)
    words[-1] = _checksum(words[:-1], sites=1)
    return words


def _largest(values: Floats, sites: int) -> float:
    if not (largest := max(values.max(), -values.min())) <= LARGEST_TOTAL / sites:
        raise OverflowError("a value is not finite, or too large to sum")
    return largest


def _whole(values: Floats, one: float) -> Floats:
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
    """The first `halved` numbers, in float32. They overwrite their words, so `decode` first."""
    pairs = total[: halved - halved // 2]

    def take_apart(block: slice) -> None:
        packed, values = pairs[block] + _LOWER_SIGN, pairs[block].view(np.float32)
        packed ^= _LOWER_SIGN
        values[:] = packed.view("<i4")
        values *= 1 / _HALVED_ONE

    in_blocks(take_apart, pairs)
    return pairs.view(np.float32)[:halved]


def add(total: Words, answer: Words) -> None:
    in_blocks(lambda block: np.add(total[block], answer[block], out=total[block]), total)


def _checksum(words: Words, *, sites: int) -> int:
    """Word i weighs 2i + 3. Each weight is odd, so no change to a word vanishes modulo 2**64."""

    def weigh(block: slice) -> int:
        own = words[block]
        return int(np.einsum("i,i", _ODD[: len(own)], own)) + 2 * block.start * int(own.sum())

    return (sites + sum(in_blocks(weigh, words))) % 2**64


def split_into_limbs(values: Floats) -> Floats:
    """Spread values of unknown size, from 1e-19 to 1e24, over `LIMBS` that each fit the range."""
    limbs = []
    for unit in _LIMB_UNITS[:-1]:
        limbs.append(np.rint(values / unit))
        values = values - limbs[-1] * unit
    return np.stack([*limbs, values / _LIMB_UNITS[-1]])


def join_limbs(limbs: Floats) -> Floats:
    return np.tensordot(_LIMB_UNITS, limbs, axes=1)
