"""Figures from patients' labels and probabilities, with bootstrap intervals."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers, Mask

_RESAMPLES = 1000
_CELLS_AT_ONCE = 1 << 20
CONFIDENCE_BINS = 10
_CONFIDENT_SHARE = 0.6
SMALLEST_PROBABILITY = 1e-15


def score(labels: Integers, probabilities: Floats, classes: Sequence[str]) -> dict[str, Any]:
    """Figures and their 95% intervals, as JSON. Patients with NaN probabilities are left out.

    A figure that is undefined, such as the recall of a class with no patient, is None.
    """
    scored = ~np.isnan(probabilities).any(axis=1)
    labels, probabilities = labels[scored], probabilities[scored]
    exact = weighted_metrics(labels, probabilities, np.ones((1, len(labels))))
    draws = bootstrap(labels, probabilities)
    return {
        "patients": len(labels),
        **_as_json({name: values[0] for name, values in exact.items()}, classes),
        "calibration_error": calibration_error(reliability(labels, probabilities)),
        "intervals": _as_json({name: interval(values) for name, values in draws.items()}, classes),
    }


def bootstrap(labels: Integers, probabilities: Floats) -> Arrays:
    """Each figure on resamples of the patients. Equally many patients get the same resamples."""
    blocks = [weighted_metrics(labels, probabilities, counts) for counts in _resamples(len(labels))]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def interval(draws: Floats) -> Floats:
    """The middle 95% of the draws along the first axis, as a new last axis."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.moveaxis(np.nanquantile(draws, [0.025, 0.975], axis=0), 0, -1)


def weighted_metrics(labels: Integers, probabilities: Floats, weights: Floats) -> Arrays:
    """The figures once for each row of `weights`, which says how often each patient counts."""
    classes = probabilities.shape[1]
    cells = labels * classes + probabilities.argmax(axis=1)
    confusion = np.stack([np.bincount(cells, row, classes**2) for row in weights])
    confusion = confusion.reshape(-1, classes, classes)
    right = confusion.diagonal(axis1=1, axis2=2)
    of_label = probabilities[np.arange(len(labels)), labels].clip(SMALLEST_PROBABILITY)
    # A class with no patient has no recall and no AUC, and the means leave it out.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        recall = right / confusion.sum(axis=2)
        aucs = [_auc(labels == c, probabilities[:, c], weights) for c in range(classes)]
        return {
            "accuracy": right.sum(axis=1) / weights.sum(axis=1),
            "balanced_accuracy": np.nanmean(recall, axis=1),
            "macro_auc": np.nanmean(aucs, axis=0),
            "log_loss": -weights @ np.log(of_label) / weights.sum(axis=1),
            "recall": recall,
            "confusion": confusion.astype(np.int64),
        }


def reliability(labels: Integers, probabilities: Floats) -> Floats:
    """For each bin of confidence: its patients, their summed confidence, and those called right."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    bins = (confidence * CONFIDENCE_BINS).astype(np.intp).clip(max=CONFIDENCE_BINS - 1)
    return np.array([np.bincount(bins, row, CONFIDENCE_BINS) for row in (None, confidence, right)])


def calibration_error(bins: Floats) -> float:
    """The mean gap between confidence and accuracy, from `reliability`."""
    patients, confidence, right = bins
    return float(np.abs(confidence - right).sum() / max(patients.sum(), 1))


def confident_accuracy(labels: Integers, probabilities: Floats) -> float:
    """The accuracy of the most confident 60% of the calls."""
    surest = np.argsort(-probabilities.max(axis=1), kind="stable")
    surest = surest[: math.ceil(_CONFIDENT_SHARE * len(labels))]
    return float((probabilities[surest].argmax(axis=1) == labels[surest]).mean())


def score_sets(labels: Integers, sets: Mask, classes: Sequence[str]) -> dict[str, Any]:
    """How often prediction sets hold the label, and how large they are."""
    covered, sizes = sets[np.arange(len(labels)), labels], sets.sum(axis=1)
    return {
        "coverage": float(covered.mean()),
        "class_coverage": {
            name: float(covered[labels == number].mean()) if number in labels else None
            for number, name in enumerate(classes)
        },
        "mean_size": float(sizes.mean()),
        "uncertain": float((sizes > 1).mean()),
    }


def auc_from_counts(positives: Floats, negatives: Floats) -> Floats:
    """One class against the rest, from counts at rising scores on the last axis. A tie is half."""
    beaten = negatives.cumsum(axis=-1) - negatives / 2
    return np.vecdot(positives, beaten) / (positives.sum(axis=-1) * negatives.sum(axis=-1))


def _auc(is_positive: Integers, scores: Floats, weights: Floats) -> Floats:
    order = scores.argsort()
    _, starts = np.unique(scores[order], return_index=True)
    ranked = weights[:, order]
    positives = np.add.reduceat(ranked * is_positive[order], starts, axis=1)
    return auc_from_counts(positives, np.add.reduceat(ranked, starts, axis=1) - positives)


def _resamples(patients: int) -> Iterator[Floats]:
    generator = np.random.default_rng(0)
    block = max(_CELLS_AT_ONCE // max(patients, 1), 1)
    for start in range(0, _RESAMPLES, block):
        drawn = generator.integers(patients, size=(min(block, _RESAMPLES - start), patients))
        yield np.array([np.bincount(row, minlength=patients) for row in drawn], dtype=np.float64)


def _as_json(figures: Arrays, classes: Sequence[str]) -> dict[str, Any]:
    plain = {name: np.where(np.isnan(v), np.array(None), v).tolist() for name, v in figures.items()}
    return {**plain, "recall": dict(zip(classes, plain["recall"], strict=True))}
