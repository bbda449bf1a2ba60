"""Fitting a model's class priors, temperature and thresholds to one site's patients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask, log_softmax, softmax
from mmsub._util.errors import MmsubError
from mmsub.assessment.calibration import Calibration
from mmsub.assessment.exact import conformal_thresholds
from mmsub.assessment.histograms import EDGES, SMALLEST_PROBABILITY, histograms_of

FEWEST_PATIENTS, FEWEST_OF_A_CLASS = 30, 5
# Precisions of the pull towards the model as it is. Each is worth a few patients.
_PULL_ON_SHARPNESS, _PULL_ON_PRIORS = 4, 0.5
_LEAST_SHARPNESS = 0.02
_MOST_STEPS = 50


class Seen(NamedTuple):
    """The rows of the patients who have at least a combination, and their scores with only it."""

    rows: Integers
    scores: Floats


class Recalibrated(NamedTuple):
    """The calibrated logits were multiplied by `sharpness`, and then `offsets` were added."""

    calibration: Calibration
    sharpness: float
    offsets: Floats


def check_enough(labels: Integers) -> None:
    sizes = np.bincount(labels)
    if len(labels) < FEWEST_PATIENTS or (sizes >= FEWEST_OF_A_CLASS).sum() < 2:
        raise MmsubError(
            f"Recalibrating needs {FEWEST_PATIENTS} patients, with {FEWEST_OF_A_CLASS} each of two "
            f"classes or more. This cohort has {len(labels)}, of whom {sizes.max()} are of one "
            "class. Add patients, or leave out --recalibrate."
        )


def recalibrate(
    old: Calibration,
    logits: Floats,
    labels: Integers,
    seen: Sequence[Seen],
    chosen: Mask,
    *,
    coverage: float,
) -> Recalibrated:
    """Fit on the `chosen` patients.

    Args:
        logits: Calibrated by `old`.
        seen: For each of `old.combinations`, with the scores of `old.set_scores`.
    """
    sharpness, offsets = _fit(
        log_softmax(logits[chosen]).clip(np.log(SMALLEST_PROBABILITY)), labels[chosen]
    )
    thresholds = np.zeros((len(seen), logits.shape[1])) + old.thresholds
    for row, (rows, scores) in zip(thresholds, seen, strict=True):
        counts = histograms_of(labels[rows[chosen[rows]]], scores[chosen[rows]])["positives"]
        own = conformal_thresholds(counts, coverage)
        # A class too small for a quantile keeps its threshold, lowered to cover those at hand.
        lowest = np.where(counts.any(axis=1), EDGES[(counts > 0).argmax(axis=1)], 1)
        row[:] = np.where(own > 0, own, np.minimum(row, lowest))
    calibration = replace(
        old,
        sharpness=sharpness * old.sharpness,
        thresholds=thresholds,
        offsets=offsets if old.offsets is None else offsets + sharpness * old.offsets,
    )
    return Recalibrated(calibration, sharpness, offsets)


def _fit(logits: Floats, labels: Integers) -> tuple[float, Floats]:
    """Bias-corrected temperature scaling, by Newton's method."""
    classes = logits.shape[1]
    truth, start = np.eye(classes)[labels], np.append(1.0, np.zeros(classes))
    pull = np.append(_PULL_ON_SHARPNESS, np.full(classes, _PULL_ON_PRIORS))

    def loss(weights: Floats) -> float:
        fit = np.vdot(truth, log_softmax(weights[0] * logits + weights[1:]))
        return float(pull @ (weights - start) ** 2 / 2 - fit)

    weights = start.copy()
    for _ in range(_MOST_STEPS):
        shares = softmax(weights[0] * logits + weights[1:])
        centred, errors = logits - np.vecdot(shares, logits)[:, None], shares - truth
        slope = np.append(np.vdot(errors, logits), errors.sum(axis=0)) + pull * (weights - start)
        curvature = np.diag(pull + np.append(np.vdot(shares, centred**2), shares.sum(axis=0)))
        curvature[0, 1:] = curvature[1:, 0] = (shares * centred).sum(axis=0)
        curvature[1:, 1:] -= shares.T @ shares
        step = -np.linalg.solve(curvature, slope)
        while loss(weights + step) > loss(weights) + 1e-9:
            step /= 2
        weights += step
        if abs(step).max() < 1e-6:
            break
    if weights[0] < _LEAST_SHARPNESS:
        raise MmsubError(
            "The model's probabilities say nothing of these labels, or run against them, and "
            "recalibrating cannot fix that. Check labels.values and the codes in the data file."
        )
    return float(weights[0]), weights[1:]
