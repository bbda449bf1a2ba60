"""Remedies for unequal classes. Each makes the classes equal across the study, not in a site."""

from typing import Literal, TypeAlias

import numpy as np

from mmsub.probabilities import log_prior
from mmsub.types import Floats, Integers

Remedy: TypeAlias = Literal["none", "oversample", "stratified", "loss_weights"]


def balancing_weights(class_counts: Integers) -> Floats:
    """A weight for each class that makes them equal, and averages 1 over the patients."""
    return class_counts.sum() / len(class_counts) / np.maximum(class_counts, 1)


def class_weights(remedy: Remedy, class_counts: Integers) -> Floats:
    """How much a patient of each class counts in training."""
    return np.ones(len(class_counts)) if remedy == "none" else balancing_weights(class_counts)


def trained_log_prior(remedy: Remedy, class_counts: Integers) -> Floats:
    """The prior that the logits of a network trained with `remedy` carry."""
    return log_prior(class_counts * class_weights(remedy, class_counts))


def epoch_batches(
    labels: Integers,
    remedy: Remedy,
    class_counts: Integers,
    *,
    batch_size: int,
    generator: np.random.Generator,
) -> list[Integers]:
    """The rows of each batch of one epoch. Batches differ in size by one at most."""
    rows = generator.permutation(len(labels))
    if remedy in ("oversample", "stratified"):
        weights = balancing_weights(class_counts)
        # Oversampling keeps all of the largest class. Stratifying keeps the epoch's length.
        expected = weights[labels] / (weights.min() if remedy == "oversample" else 1)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        # Rounding the running total gives each class its expected number to within one.
        running = np.floor(np.cumsum(expected[rows]) + generator.random()).astype(np.intp)
        rows = np.repeat(rows, np.diff(running, prepend=0))
    if remedy == "oversample":
        rows = generator.permutation(rows)
    count = -(-len(rows) // batch_size)
    # Dealing rows that are in class order gives every batch the same share of each class.
    return [rows[start::count] for start in range(count)]
