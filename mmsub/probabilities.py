"""Between logits and probabilities. SciPy has these, but is slow to import and to call."""

import numpy as np

from mmsub.types import Array, Floats


def log_softmax(logits: Floats, axis: int = -1) -> Floats:
    shifted = logits - logits.max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def softmax(logits: Floats, axis: int = -1) -> Floats:
    return np.exp(log_softmax(logits, axis))


def log_prior(class_counts: Array) -> Floats:
    """Half a patient is added to each class, so that an empty one stays finite."""
    return log_softmax(np.log(class_counts + 0.5))
