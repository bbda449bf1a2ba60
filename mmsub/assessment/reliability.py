"""Whether each class's probability can be taken at its word: its curve, slope and intercept."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats
from mmsub.assessment.histograms import SMALLEST_PROBABILITY, bins_of
from mmsub.assessment.intervals import Estimate, Z, proportion

_FEWEST_FOR_A_SLOPE = 3
_POINTS, _PATIENTS_PER_POINT = 10, 15
_MOST_STEPS = 60


def log_odds(probabilities: Floats) -> Floats:
    bounded = probabilities.clip(SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)
    return np.log(bounded) - np.log1p(-bounded)


def binned_log_odds(probabilities: Floats, cuts: Floats) -> Floats:
    """Classes by bins: the sum of the log-odds of those whom `histograms_of` counts there."""
    columns = zip(bins_of(probabilities, cuts).T, log_odds(probabilities).T, strict=True)
    return np.array([np.bincount(bins, own, cuts.shape[-1] + 1) for bins, own in columns])


def class_calibration(
    positives: Floats, everyone: Floats, summed: Floats, classes: Sequence[str], *, noisy: bool
) -> dict[str, Any]:
    """For each class against the rest, from histograms and `binned_log_odds`.

    The `slope` is that of a logistic regression on the log-odds, and the `intercept` that of one
    whose slope is held at 1. Noisy counts give neither. `curve` has rows of the mean probability,
    the share that is of the class, that share's interval, and the patients.
    """
    found: dict[str, Any] = {}
    for name, *rows in zip(classes, positives, everyone, summed, strict=True):
        hits, sizes, odds = (row[rows[1] >= 0.5] for row in rows)
        odds, ones = odds / sizes, np.ones(len(sizes))
        fits: dict[str, Estimate | None] = {"intercept": None, "slope": None}
        fewer = 0 if noisy else min(hits.sum(), (sizes - hits).sum())
        if fewer:
            fits["intercept"] = _last_weight(ones[:, None], odds, hits, sizes)
            # Where the two sides do not overlap, no slope is steep enough.
            own, others = odds[hits > 0], odds[hits < sizes]
            if (
                fewer >= _FEWEST_FOR_A_SLOPE
                and own.min() < others.max()
                and others.min() < own.max()
            ):
                fits["slope"] = _last_weight(np.column_stack([ones, odds]), 0 * odds, hits, sizes)
        found[name] = {
            "expected": float(sizes @ _expit(odds)),
            "observed": max(round(hits.sum()), 0),
            **{key: fit and fit.value for key, fit in fits.items()},
            "intervals": {key: fit and fit.interval for key, fit in fits.items()},
            "curve": _curve(_expit(odds), hits, sizes),
        }
    return found


def _expit(odds: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -odds))


def _last_weight(design: Floats, offset: Floats, hits: Floats, sizes: Floats) -> Estimate | None:
    """Newton's method on grouped counts, with Wald's interval."""

    def loss(weights: Floats) -> float:
        odds = offset + design @ weights
        return float(sizes @ np.logaddexp(0, odds) - hits @ odds)

    weights = np.zeros(design.shape[1])
    for _ in range(_MOST_STEPS):
        shares = _expit(offset + design @ weights)
        covariance = np.linalg.pinv(design.T * (sizes * shares * (1 - shares)) @ design)
        step = covariance @ (design.T @ (hits - sizes * shares))
        if abs(step).max() < 1e-6:
            value, reach = float(weights[-1]), Z * float(covariance[-1, -1]) ** 0.5
            return Estimate(value, value - reach, value + reach)
        while loss(weights + step) > loss(weights) + 1e-9:
            step /= 2
        weights += step
    return None


def _curve(probabilities: Floats, hits: Floats, sizes: Floats) -> list[list[float]]:
    """Tenths of the probability, each joined to the next until it has enough patients to read."""
    tenths = (probabilities * _POINTS).astype(np.intp).clip(max=_POINTS - 1)
    sums = [np.bincount(tenths, row, _POINTS) for row in (sizes, sizes * probabilities, hits)]
    groups: list[Floats] = []
    for tenth in np.transpose(sums):
        if groups and groups[-1][0] < _PATIENTS_PER_POINT:
            groups[-1] += tenth
        elif tenth[0]:
            groups.append(tenth)
    if len(groups) > 1 and groups[-1][0] < _PATIENTS_PER_POINT / 2:
        groups[-2:] = [groups[-2] + groups[-1]]
    return [
        [float(summed / size), *proportion(own, size - own), round(size)]
        for size, summed, own in groups
    ]
