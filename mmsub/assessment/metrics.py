"""Figures from patients' own labels and probabilities, where those are at hand."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers
from mmsub.assessment.histograms import histograms_of, metrics_of, own_cuts, without_curves
from mmsub.assessment.intervals import Z, auc_from_counts

_RESAMPLES = 1000
_CELLS_AT_ONCE = 1 << 20
_CONFIDENT_SHARE = 0.6


def score(labels: Integers, probabilities: Floats, classes: Sequence[str]) -> dict[str, Any]:
    """The exact figures of `metrics_of`. Patients with NaN probabilities are left out."""
    return without_curves(score_with_curves(labels, probabilities, classes))


def score_with_curves(
    labels: Integers, probabilities: Floats, classes: Sequence[str]
) -> dict[str, Any]:
    scored = ~np.isnan(probabilities).any(axis=1)
    labels, probabilities = labels[scored], probabilities[scored]
    return metrics_of(histograms_of(labels, probabilities, own_cuts(probabilities)), classes)


def confident_accuracy(labels: Integers, probabilities: Floats) -> float:
    """The accuracy of the most confident 60% of the calls."""
    surest = np.argsort(-probabilities.max(axis=1), kind="stable")
    surest = surest[: math.ceil(_CONFIDENT_SHARE * len(labels))]
    return float((probabilities[surest].argmax(axis=1) == labels[surest]).mean())


def gain(labels: Integers, one: Floats, other: Floats) -> dict[str, dict[str, Any]]:
    """The figures of `one` less those of `other` on the same patients, with paired 95% intervals.

    As in Bonett and Price's interval, one more patient on each side is taken to differ. Otherwise
    two models that agree on a few patients would be declared the same.
    """
    found, others = {}, _influences(labels, other)
    for name, (value, influence, step) in _influences(labels, one).items():
        difference = float(value - others[name][0])
        reach = Z * math.sqrt(((influence - others[name][1]) ** 2).sum() + 2 * step**2)
        interval = [max(difference - reach, -1), min(difference + reach, 1)]
        found[name] = {"value": difference, "interval": interval}
    return found


def losses(labels: Integers, fused: Floats, without: Mapping[str, Floats]) -> dict[str, Any]:
    """For each modality, the `gain` from it among those whose probabilities `without` it exist."""
    found = {}
    for name, probabilities in without.items():
        if (known := ~np.isnan(probabilities).any(axis=1)).any():
            lost = gain(labels[known], fused[known], probabilities[known])
            found[name] = {"patients": int(known.sum()), **lost}
    return found


def _influences(labels: Integers, probabilities: Floats) -> dict[str, tuple[float, Floats, float]]:
    """Each figure, each patient's part in its error, and how far one patient can move it."""
    right, sizes = probabilities.argmax(axis=1) == labels, np.bincount(labels)
    present = np.flatnonzero(sizes)
    recalls, weights = np.bincount(labels, right) / sizes.clip(1), 1 / sizes.clip(1) / len(present)
    step = float(np.sqrt((weights[present] ** 2).mean()))
    found = {
        "accuracy": (right.mean(), (right - right.mean()) / len(right), 1 / len(right)),
        "balanced_accuracy": (
            recalls @ (weights * sizes),
            (right - recalls[labels]) * weights[labels],
            step,
        ),
    }
    if len(present) > 1:
        auc, influence = 0.0, np.zeros(len(labels))
        for label in present:
            own, scores = labels == label, probabilities[:, label]
            beaten, beating = _ranks(scores[own], scores[~own]), _ranks(-scores[~own], -scores[own])
            auc += beaten.mean()
            influence[own] += (beaten - beaten.mean()) / len(beaten)
            influence[~own] += (beating - beating.mean()) / len(beating)
        found["macro_auc"] = (auc / len(present), influence / len(present), step / 2)
    return found


def _ranks(scores: Floats, among: Floats) -> Floats:
    """The share of `among` that lies below each score. A tie is half."""
    among = np.sort(among)
    return (among.searchsorted(scores) + among.searchsorted(scores, "right")) / (2 * len(among))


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
    right = probabilities.argmax(axis=1) == labels
    # A class with no patient has no AUC, and the mean leaves it out.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        aucs = [_auc(labels == c, scores, weights) for c, scores in enumerate(probabilities.T)]
        return {
            "accuracy": weights @ right / weights.sum(axis=1),
            "macro_auc": np.nanmean(aucs, axis=0),
        }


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
