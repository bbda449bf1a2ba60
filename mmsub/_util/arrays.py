"""Names for arrays, and softmax, which SciPy has but is slow to import and to call."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Arrays = dict[str, Array]
type Floats = NDArray[np.floating[Any]]
type Integers = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Shapes = dict[str, tuple[int, ...]]


def row_by_row(rows: Floats, matrix: Floats) -> Floats:
    """`rows @ matrix`, where no row's last bits depend on how many others there are, or where.

    Crafted weights can make those bits decide a patient's call, so privacy rests on them.
    """
    return np.vecmat(np.ascontiguousarray(rows), matrix)


def log_softmax(logits: Floats, axis: int = -1) -> Floats:
    shifted = logits - logits.max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def softmax(logits: Floats) -> Floats:
    return np.exp(log_softmax(logits))


def log_prior(class_counts: Array) -> Floats:
    """Half a patient is added to each class, so that an empty one stays finite."""
    return log_softmax(np.log(class_counts + 0.5))
