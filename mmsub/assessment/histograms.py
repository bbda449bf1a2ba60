"""Counts that add up over sites, and the metrics, 95% intervals and curves that follow."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers, Shapes
from mmsub.assessment.metrics import (
    CONFIDENCE_BINS,
    SMALLEST_PROBABILITY,
    auc_from_counts,
    calibration_error,
    reliability,
)

# In log-odds, finest where the classes overlap. Finer bins would come closer to listing patients.
_LOG_ODDS = 1.5 * np.sinh(np.linspace(-2.6, 2.6, 127))
EDGES = np.concatenate([[0], 1 / (1 + np.exp(-_LOG_ODDS)), [1]])
_Z = 1.96


def histogram_shapes(classes: int) -> Shapes:
    return {
        "confusion": (classes, classes),
        "positives": (classes, len(EDGES) - 1),
        "everyone": (classes, len(EDGES) - 1),
        "reliability": (3, CONFIDENCE_BINS),
        "loss": (2,),
    }


def histograms_of(labels: Integers, probabilities: Floats) -> Arrays:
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


class Estimate(NamedTuple):
    """A share. Its interval lies about `centre`, which is pulled in where patients are few."""

    value: float
    centre: float
    deviation: float

    @property
    def interval(self) -> list[float]:
        reach = _Z * self.deviation
        low, high = min(self.centre - reach, self.value), max(self.centre + reach, self.value)
        return [max(low, 0), min(high, 1)]


def proportion(hits: float, misses: float, noise: tuple[float, float] = (0, 0)) -> Estimate:
    """Agresti and Coull's interval, widened by the variances of the noise in the two counts."""
    hits, misses = max(float(hits), 0), max(float(misses), 0)
    patients = hits + misses + 4
    centre = (hits + 2) / patients
    from_noise = (noise[0] * (1 - centre) ** 2 + noise[1] * centre**2) / patients**2
    value = hits / (hits + misses) if hits + misses else centre
    return Estimate(value, centre, float(np.sqrt(centre * (1 - centre) / patients + from_noise)))


def metrics_of(
    histograms: Arrays, classes: Sequence[str], deviations: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """The keys of `metrics.score`, with curves. `deviations` is the noise in each cell."""
    noise = {name: (deviations or {}).get(name, 0) ** 2 for name in histograms}
    confusion, count, cell = histograms["confusion"], len(classes), noise["confusion"]
    sizes, right = confusion.sum(axis=1), confusion.diagonal()
    accuracy = proportion(
        right.sum(), sizes.sum() - right.sum(), (count * cell, count * (count - 1) * cell)
    )
    recalls = {
        name: proportion(right[c], sizes[c] - right[c], (cell, (count - 1) * cell))
        for c, name in enumerate(classes)
        if sizes[c] >= 0.5
    }
    positives, negatives = histograms["positives"], histograms["everyone"] - histograms["positives"]
    ranked = [c for c in range(count) if min(positives[c].sum(), negatives[c].sum()) >= 0.5]
    aucs = {classes[c]: _auc(positives[c], negatives[c], noise) for c in ranked}
    shares = {
        "accuracy": accuracy,
        "balanced_accuracy": _mean(list(recalls.values()), independent=True),
        "macro_auc": _mean(list(aucs.values()), independent=False),
    }
    loss, loss_interval = (None, None) if deviations else _log_loss(histograms["loss"], sizes.sum())
    return {
        "patients": max(round(sizes.sum()), 0),
        "class_counts": dict(zip(classes, _whole(sizes), strict=True)),
        **{name: share and share.value for name, share in shares.items()},
        "log_loss": loss,
        "calibration_error": None if deviations else calibration_error(histograms["reliability"]),
        "recall": {name: recalls[name].value if name in recalls else None for name in classes},
        "auc": {name: aucs[name].value if name in aucs else None for name in classes},
        "confusion": _whole(confusion),
        "intervals": {
            **{name: share and share.interval for name, share in shares.items()},
            "log_loss": loss_interval,
            "recall": {name: recall.interval for name, recall in recalls.items()},
        },
        "curves": {
            "roc": {classes[c]: _roc(positives[c], negatives[c]) for c in ranked},
            "reliability": [
                [
                    float(confidence / patients),
                    float(np.clip(hits / patients, 0, 1)),
                    round(patients),
                ]
                for patients, confidence, hits in histograms["reliability"].T
                if patients >= 0.5
            ],
        },
    }


def site_accuracy(right: int, patients: int) -> dict[str, Any]:
    found = proportion(right, patients - right)
    return {"patients": patients, "accuracy": found.value, "interval": found.interval}


def without_curves(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in found.items() if name != "curves"}


def _auc(positives: Floats, negatives: Floats, noise: Mapping[str, float]) -> Estimate:
    """DeLong's variance, with each cell's noise added to its count's."""
    auc = float(np.clip(auc_from_counts(positives, negatives), 0, 1))
    beaten = ((negatives.cumsum() - negatives / 2) / negatives.sum()).clip(0, 1)
    beating = (1 - (positives.cumsum() - positives / 2) / positives.sum()).clip(0, 1)
    variance = sum(
        (counts.clip(0) + added) @ (share - auc) ** 2 / counts.sum() ** 2
        for counts, share, added in (
            (positives, beaten, noise["positives"]),
            (negatives, beating, noise["positives"] + noise["everyone"]),
        )
    )
    # A few patients in perfect order have no variance, but one more could move the AUC this far.
    least = 0.5 / (min(positives.sum(), negatives.sum()) + 1)
    return Estimate(auc, auc, float(max(np.sqrt(variance), least)))


def _mean(estimates: Sequence[Estimate], *, independent: bool) -> Estimate | None:
    """Totals do not show how the classes' AUCs move together, so they get the widest case."""
    if not estimates:
        return None
    values, centres, deviations = np.array(estimates).T
    deviation = np.linalg.norm(deviations, ord=2 if independent else 1) / len(values)
    return Estimate(float(values.mean()), float(centres.mean()), float(deviation))


def _log_loss(sums: Floats, patients: float) -> tuple[float, list[float]]:
    mean, mean_square = (sums / patients).tolist()
    reach = _Z * float(max(mean_square - mean**2, 0) / patients) ** 0.5
    return mean, [max(mean - reach, 0), mean + reach]


def _roc(positives: Floats, negatives: Floats) -> list[list[float]]:
    """False and true positive rates. Noise could make them fall, so they are kept rising."""
    counts = np.column_stack([negatives, positives])[::-1]
    rates = (counts.cumsum(axis=0) / counts.sum(axis=0)).clip(0, 1)
    return [[0, 0], *np.maximum.accumulate(rates)[counts.any(axis=1)].round(4).tolist()]


def _whole(counts: Floats) -> list[Any]:
    return np.rint(counts).clip(0).astype(int).tolist()
