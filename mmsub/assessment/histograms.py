"""Counts that add up over sites, and the metrics and curves that follow from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers, Mask, Shapes
from mmsub.assessment.intervals import aucs, mean_loss, mean_of_shares, proportion

CONFIDENCE_BINS = 10
SMALLEST_PROBABILITY = 1e-15
# In log-odds, finest where the classes overlap. Finer bins would come closer to listing patients.
_LOG_ODDS = 1.5 * np.sinh(np.linspace(-2.6, 2.6, 127))
EDGES = np.concatenate([[0], 1 / (1 + np.exp(-_LOG_ODDS)), [1]])


def histogram_shapes(classes: int, bins: int = len(EDGES) - 1) -> Shapes:
    return {
        "confusion": (classes, classes),
        "positives": (classes, bins),
        "everyone": (classes, bins),
        "reliability": (3, CONFIDENCE_BINS),
        "loss": (2,),
    }


def own_cuts(probabilities: Floats) -> Floats:
    """Cuts that give each value a bin, so that the figures are exact. They list the patients."""
    return np.sort(probabilities, axis=0)[1:].T


def bins_of(probabilities: Floats, cuts: Floats = EDGES[1:-1]) -> Integers:
    """Patients by classes. `cuts` lie between the bins, in one row or in one for each class."""
    cuts = np.broadcast_to(cuts, (probabilities.shape[1], cuts.shape[-1]))
    found = [np.searchsorted(*own, side="right") for own in zip(cuts, probabilities.T, strict=True)]
    return np.column_stack(found)


def histograms_of(labels: Integers, probabilities: Floats, cuts: Floats = EDGES[1:-1]) -> Arrays:
    """Count the patients.

    Returns:
        `confusion`: Labels by predictions.
        `positives`, `everyone`: For each class, its probability's histogram among its own patients
            and among all.
        `reliability`: For each bin of confidence: its patients, their summed confidence, and those
            called right.
        `loss`: The sum of the log-losses, and of their squares.
    """
    classes, bins, patients = probabilities.shape[1], cuts.shape[-1] + 1, np.arange(len(labels))
    cells = np.arange(classes) * bins + bins_of(probabilities, cuts)
    losses = -np.log(probabilities[patients, labels].clip(SMALLEST_PROBABILITY))
    confidence, calls = probabilities.max(axis=1), probabilities.argmax(axis=1)
    sureness = (confidence * CONFIDENCE_BINS).astype(np.intp).clip(max=CONFIDENCE_BINS - 1)
    weights = (None, confidence, calls == labels)
    return {
        "confusion": _counts(labels * classes + calls, classes, classes),
        "positives": _counts(cells[patients, labels], classes, bins),
        "everyone": _counts(cells.ravel(), classes, bins),
        "reliability": np.array([np.bincount(sureness, row, CONFIDENCE_BINS) for row in weights]),
        "loss": np.array([losses.sum(), losses @ losses]),
    }


def _counts(cells: Integers, rows: int, columns: int) -> Integers:
    return np.bincount(cells, minlength=rows * columns).reshape(rows, columns)


def metrics_of(
    histograms: Arrays, classes: Sequence[str], deviations: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Figures, their 95% intervals and curves, as JSON. `deviations` is the noise in each cell.

    A figure that is undefined, such as the recall of a class with no patient, is None.
    """
    noise = {name: (deviations or {}).get(name, 0) ** 2 for name in histograms}
    confusion, count, cell = histograms["confusion"], len(classes), noise["confusion"]
    sizes, right = confusion.sum(axis=1), confusion.diagonal()

    def by_class(totals: Floats) -> dict[str, Any]:
        return {
            name: proportion(right[c], totals[c] - right[c], (cell, (count - 1) * cell))
            for c, name in enumerate(classes)
            if totals[c] >= 0.5
        }

    positives, negatives = histograms["positives"], histograms["everyone"] - histograms["positives"]
    ranked = [c for c in range(count) if min(positives[c].sum(), negatives[c].sum()) >= 0.5]
    own_aucs, macro_auc = aucs(
        positives[ranked],
        negatives[ranked],
        (noise["positives"], noise["positives"] + noise["everyone"]),
    )
    of_classes = {
        "recall": by_class(sizes),
        "precision": by_class(confusion.sum(axis=0)),
        "auc": {classes[c]: found for c, found in zip(ranked, own_aucs, strict=True)},
    }
    is_exact = not deviations and sizes.sum() > 0
    overall = {
        "accuracy": proportion(
            right.sum(), sizes.sum() - right.sum(), (count * cell, count * (count - 1) * cell)
        ),
        "balanced_accuracy": mean_of_shares(list(of_classes["recall"].values()), count),
        "macro_auc": macro_auc,
        "log_loss": mean_loss(histograms["loss"], sizes.sum()) if is_exact else None,
    }
    binned, confidence, hits = histograms["reliability"]
    return {
        "patients": max(round(sizes.sum()), 0),
        "class_counts": dict(zip(classes, _whole(sizes), strict=True)),
        **{name: found and found.value for name, found in overall.items()},
        "calibration_error": float(abs(confidence - hits).sum() / sizes.sum())
        if is_exact
        else None,
        **{
            name: {label: found[label].value if label in found else None for label in classes}
            for name, found in of_classes.items()
        },
        "confusion": _whole(confusion),
        "intervals": {
            **{name: found and found.interval for name, found in overall.items()},
            **{
                name: {label: own.interval for label, own in found.items()}
                for name, found in of_classes.items()
            },
        },
        "curves": {
            "roc": {classes[c]: _roc(positives[c], negatives[c]) for c in ranked},
            "reliability": [
                [float(summed / size), float(np.clip(own / size, 0, 1)), round(size)]
                for size, summed, own in zip(binned, confidence, hits, strict=True)
                if size >= 0.5
            ],
        },
    }


def set_counts(labels: Integers, sets: Mask, uncertain: Mask) -> Arrays:
    """`covered` is each class's patients whose set holds it, and those whose set does not."""
    missed = ~sets[np.arange(len(labels)), labels]
    return {
        "covered": _counts(2 * labels + missed, sets.shape[1], 2),
        "set_sizes": sets.sum(),
        "uncertain": uncertain.sum(),
    }


def sets_of(counts: Arrays, classes: Sequence[str], deviation: float = 0) -> dict[str, Any]:
    """How often prediction sets hold the label, and how large they are, from `set_counts`."""
    covered, cell, count = counts["covered"], deviation**2, len(classes)
    overall = proportion(covered[:, 0].sum(), covered[:, 1].sum(), (count * cell, count * cell))
    own = {
        name: proportion(row[0], row[1], (cell, cell))
        for name, row in zip(classes, covered, strict=True)
        if row.sum() >= 0.5
    }
    patients = max(covered.sum(), 1)
    return {
        "coverage": overall.value,
        "class_coverage": {name: own[name].value if name in own else None for name in classes},
        "mean_size": float(np.clip(counts["set_sizes"] / patients, 1, count)),
        "uncertain": float(np.clip(counts["uncertain"] / patients, 0, 1)),
        "intervals": {
            "coverage": overall.interval,
            "class_coverage": {name: found.interval for name, found in own.items()},
        },
    }


def site_accuracy(right: int, patients: int) -> dict[str, Any]:
    found = proportion(right, patients - right)
    return {"patients": patients, "accuracy": found.value, "interval": found.interval}


def without_curves(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in found.items() if name != "curves"}


def _roc(positives: Floats, negatives: Floats) -> list[list[float]]:
    """False and true positive rates at the corners. Noise could make them fall, so they rise."""
    counts = np.column_stack([negatives, positives])[::-1]
    counts = counts[counts.any(axis=1)]
    rates = np.maximum.accumulate((counts.cumsum(axis=0) / counts.sum(axis=0)).clip(0, 1))
    goes_straight_on = np.append(((counts[1:] == 0) & (counts[:-1] == 0)).any(axis=1), False)
    return [[0, 0], *rates[~goes_straight_on].round(4).tolist()]


def _whole(counts: Floats) -> list[Any]:
    return np.rint(counts).clip(0).astype(int).tolist()
