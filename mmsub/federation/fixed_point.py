"""Answers as 64-bit integers: their sum is exact, the same in any order, and can be masked."""

import numpy as np
from numpy.typing import NDArray

from mmsub._util.arrays import Floats

Words = NDArray[np.uint64]

ONE = 2.0**26
# A sum of honest answers stays 32 times short of the end of the range, so most garbage shows.
LARGEST_TOTAL = 2.0**58 / ONE

_LIMB_UNITS = 2.0 ** np.arange(60, -41, -20)
LIMBS = len(_LIMB_UNITS)


def encode(values: list[Floats], *, sites: int) -> Words:
    """One site's arrays, then a 1: the total's last word shows whether the masks cancelled."""
    scaled = np.concatenate([*(np.ravel(array) for array in values), [1.0]], dtype=np.float64)
    if not max(scaled.max(), -scaled.min()) <= LARGEST_TOTAL / sites:
        raise OverflowError("a value is not finite, or too large to sum")
    scaled *= ONE
    return np.rint(scaled, out=scaled).astype(np.int64).view(np.uint64)


def decode(total: Words, *, sites: int) -> Floats:
    values = total.view(np.int64) / ONE
    if values[-1] != sites or max(values.max(), -values.min()) > LARGEST_TOTAL:
        raise OverflowError("the answers do not add up to a total")
    return values[:-1]


def split_into_limbs(values: Floats) -> Floats:
    """Spread values of unknown size, from 1e-19 to 1e24, over `LIMBS` that each fit the range."""
    limbs = []
    for unit in _LIMB_UNITS[:-1]:
        limbs.append(np.rint(values / unit))
        values = values - limbs[-1] * unit
    return np.stack([*limbs, values / _LIMB_UNITS[-1]])


def join_limbs(limbs: Floats) -> Floats:
    return np.tensordot(_LIMB_UNITS, limbs, axes=1)
