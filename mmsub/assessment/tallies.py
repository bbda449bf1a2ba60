"""Counts from which every figure and curve follows. Those of two sites add up."""

import numpy as np

from mmsub.metrics import CONFIDENCE_BINS, SMALLEST_PROBABILITY, reliability
from mmsub.types import Arrays, Floats, Integers, Shapes

# In log-odds, finest where the classes overlap. Finer bins would come closer to listing patients.
_LOG_ODDS = 1.5 * np.sinh(np.linspace(-2.6, 2.6, 127))
EDGES = np.concatenate([[0], 1 / (1 + np.exp(-_LOG_ODDS)), [1]])


def tally_shapes(classes: int) -> Shapes:
    return {
        "confusion": (classes, classes),
        "positives": (classes, len(EDGES) - 1),
        "everyone": (classes, len(EDGES) - 1),
        "reliability": (3, CONFIDENCE_BINS),
        "loss": (2,),
    }


def tally(labels: Integers, probabilities: Floats) -> Arrays:
    """Count the patients.

    Returns:
        `confusion`: Labels by predictions.
        `positives`, `everyone`: For each class, its probability's histogram among its own patients
            and among all.
        `reliability`: As `metrics.reliability` gives it.
        `loss`: The sum of the log-losses, and of their squares.
    """
    classes, bins, patients = probabilities.shape[1], len(EDGES) - 1, np.arange(len(labels))
    cells = np.arange(classes) * bins + np.searchsorted(EDGES[1:-1], probabilities, side="right")
    losses = -np.log(probabilities[patients, labels].clip(SMALLEST_PROBABILITY))
    return {
        "confusion": _counts(labels * classes + probabilities.argmax(axis=1), classes, classes),
        "positives": _counts(cells[patients, labels], classes, bins),
        "everyone": _counts(cells.ravel(), classes, bins),
        "reliability": reliability(labels, probabilities),
        "loss": np.array([losses.sum(), losses @ losses]),
    }


def _counts(cells: Integers, rows: int, columns: int) -> Integers:
    return np.bincount(cells, minlength=rows * columns).reshape(rows, columns)
