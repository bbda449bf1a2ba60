"""The assessment under differential privacy: one noisy release of a few counts.

It gives a temperature, thresholds for the prediction sets, and the figures that can be read
through the noise. The others are left undefined.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers, Mask, Shapes, log_prior, softmax
from mmsub.assessment import distance
from mmsub.assessment.binormal import CUTS, MIDDLES, Curves, fit_curves, logistic
from mmsub.assessment.calibration import ALL, CLOSE, Assessment, Calibration, name_of
from mmsub.assessment.intervals import Estimate, Z, mean_of_shares, proportion
from mmsub.assessment.scoring import HeldOutQuestion, assessed_combinations, usual_size
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import PatientSum, Steps, ask
from mmsub.federation.site import Site
from mmsub.learning.training import Training
from mmsub.study import Study

# How a row's squared length is shared: for all that a patient has, and for each modality alone.
_SHARES = {
    "calls": 0.25,
    "confidence": 0.05,
    "positives": 0.45,
    "negatives": 0.1,
    "confusion": 0.15,
}
_SHARES_ALONE = {"calls": 0.5, "confidence": 0.1, "positives": 0.4}
_ALONE = 0.25
# Clipped gradients make light of confident mistakes, so private logits are too sharp.
_USUAL_SHARPNESS = 0.7
_ODDS_GROWTH = 1.25
# What is expected beforehand of the log of the sharpness, and of one patient's overconfidence.
_SHARPNESS_VARIANCE, _GAP_VARIANCE = 0.15, 0.16
# Taking out a patient's own pull is an estimate. Its error counts as this variance for a patient.
_PULL_VARIANCE = 0.15
# Coarse bins and normal curves give an AUC to about 0.02, however many the patients.
_AUC_VARIANCE, _TOP = 0.02**2, 0.95
# Once a bin's noise is this share of the patients, the curves are mostly guesses, so sets grow.
_CAUTIOUS_BETWEEN = (0.022, 0.05)
# A figure whose interval is wider says too little to be given.
_WIDEST_INTERVAL = 0.4
# Z-scores are about one in size, and nothing is released about their tails.
_DISTANCE_LIMIT = 3
_PATIENTS_PER_BLOCK = 1024


class PrivateTallies(HeldOutQuestion, PatientSum):
    """For each combination, its right and wrong calls, its confidence, and each class's own scores.

    The first also has each class's scores among the other patients, and the confusion matrix.
    """

    batched = True

    def shapes(self, study: Study) -> Shapes:
        count, classes, bins = len(self.combinations), len(study.classes), len(CUTS) + 1
        return {
            "calls": (count, 2),
            "confidence": (count,),
            "positives": (count, classes, bins),
            "negatives": (1, classes, bins),
            "confusion": (1, classes, classes),
        }

    def sensitivity(self) -> float:
        return 1

    def scales(self, row: int) -> dict[str, float]:
        """The factor on each array of one combination."""
        others = len(self.combinations) - 1
        budget = _ALONE / others if row else 1 - _ALONE * bool(others)
        shares = _SHARES_ALONE if row else _SHARES
        return {name: math.sqrt(budget * share) for name, share in shares.items()}

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        shapes, picked = self.shapes(site.study), np.flatnonzero(chosen)
        for start in range(0, len(picked), _PATIENTS_PER_BLOCK):
            block = picked[start : start + _PATIENTS_PER_BLOCK]
            parts = {name: np.zeros((len(block), *shape)) for name, shape in shapes.items()}
            for row, combination in enumerate(self.combinations):
                logits, labels, rows = self.scored(site, combination)
                inside = np.isin(rows, block)
                at = np.searchsorted(block, rows[inside])
                found = _patient_parts(logits[inside], labels[inside])
                for name, scale in self.scales(row).items():
                    parts[name][at, row] = found[name] * scale
            yield np.hstack([part.reshape(len(block), -1) for part in parts.values()])


def _patient_parts(logits: Floats, labels: Integers) -> Arrays:
    """Each is at most one long. The confidence runs from -1, for a blind guess, to 1."""
    probabilities, count = softmax(logits), logits.shape[1]
    calls, own = probabilities.argmax(axis=1), np.eye(count)[labels][..., None]
    bins = np.eye(len(CUTS) + 1)[np.searchsorted(logistic(CUTS), probabilities)]
    return {
        "calls": np.column_stack([calls == labels, calls != labels]),
        "confidence": 2 * _above_chance(probabilities.max(axis=1), count) - 1,
        "positives": own * bins,
        # Only high scores lower an AUC, and the roots of a patient's probabilities are one long.
        "negatives": (1 - own) * bins * np.sqrt(probabilities)[..., None],
        "confusion": own * np.eye(count)[calls][:, None],
    }


def _above_chance[Share: (float, Floats)](share: Share, classes: int) -> Share:
    return (classes * share - 1) / (classes - 1)


def assess_privately(
    held_out: Mapping[str, ArrayBundle],
    fusion: ArrayBundle,
    references: Mapping[str, ArrayBundle],
    training: Training,
) -> Steps[Assessment]:
    study, noise = training.study, training.noise["assessment"]
    alone = [n for n in assessed_combinations(training) if n.bit_count() == 1]
    combinations = (ALL, *(alone if len(held_out) > 1 else ()))
    fields = HeldOutQuestion.fields_for(held_out, fusion, training, combinations)
    question = PrivateTallies(**fields, noise=noise)
    total, shares = (yield from ask(question)), np.exp(log_prior(training.inventory.classes))

    sharpness, thresholds, found = [], [], {}
    for row, combination in enumerate(combinations):
        scales = question.scales(row)
        counts = {name: total[name][row] / scale for name, scale in scales.items()}
        deviations = {name: training.deviation(noise) / scale for name, scale in scales.items()}
        patients = _patients(question.patients[row], counts["calls"].sum(), deviations["calls"])
        if training.roster.left:
            # The inventory may count a lost site's patients.
            patients = max(counts["calls"].sum(), 1)
        sharpness.append(_sharpness(counts, deviations, patients, len(shares)))
        curves = [
            fit_curves(
                histogram,
                deviation=deviations["positives"],
                patients=share * patients,
                share=share,
                sharpness=sharpness[-1],
            )
            for histogram, share in zip(counts["positives"], shares, strict=True)
        ]
        caution = float(np.interp(deviations["positives"] / patients, _CAUTIOUS_BETWEEN, (0, 1)))
        lowest = np.array([own.quantile(1 - study.coverage, caution=caution) for own in curves])
        # A class that is half as likely as the call makes it uncertain, and so is in the set.
        thresholds.append(logistic(lowest.clip(max=math.log(CLOSE) / sharpness[-1])))
        doubt = _PULL_VARIANCE * patients * (noise.group == "all")
        figures = _figures(counts, deviations, curves, shares * patients, doubt)
        found[name_of(combination, training.modalities)] = _as_metrics(*figures, study.classes)

    calibration = Calibration(
        np.array(combinations),
        np.array(sharpness),
        np.array(thresholds),
        np.ones(len(sharpness)),
        usual_size(training),
    )
    limited = {name: distance.with_limit(own, _DISTANCE_LIMIT) for name, own in references.items()}
    return Assessment(calibration, limited, found)


def _patients(counted: int, called: float, deviation: float) -> float:
    """The calls count the patients better than the inventory, unless they are mostly noise."""
    trust = 1 / (1 + 2 * (deviation / max(0.1 * counted, 1)) ** 2)
    return max(trust * called + (1 - trust) * counted, 1)


def _sharpness(
    counts: Arrays, deviations: Mapping[str, float], patients: float, classes: int
) -> float:
    """Make the mean confidence the accuracy, as far as the noise and the few patients allow.

    Above chance, the odds of the confidence grow about as a power of the sharpness.
    """
    accuracy = _above_chance(proportion(*counts["calls"]).value, classes)
    confidence = (1 + float(counts["confidence"]) / patients) / 2
    both = np.clip([accuracy, confidence], 0.03, 0.97)
    wanted, given = np.log(both / (1 - both)) / _ODDS_GROWTH
    variance = (_GAP_VARIANCE * patients + deviations["calls"] ** 2 / 2) / (1 - 1 / classes) ** 2
    variance = (variance + deviations["confidence"] ** 2 / 4) / patients**2
    variance /= (_ODDS_GROWTH * both.mean() * (1 - both.mean())) ** 2
    trust = _SHARPNESS_VARIANCE / (_SHARPNESS_VARIANCE + variance)
    return math.exp(trust * (wanted - given)) * _USUAL_SHARPNESS ** (1 - trust)


type _Figures = tuple[dict[str, Estimate | None], dict[str, Sequence[Estimate]], Floats, Any]


def _figures(
    counts: Arrays,
    deviations: Mapping[str, float],
    curves: Sequence[Curves],
    sizes: Floats,
    doubt: float,
) -> _Figures:
    """Overall figures, those of each class, the classes' sizes, and the confusion matrix."""
    variance = deviations["calls"] ** 2 + doubt
    overall: dict[str, Estimate | None] = {
        "accuracy": proportion(counts["calls"][0], counts["calls"][1], (variance, variance))
    }
    if "confusion" not in counts:
        return overall, {}, sizes, None
    confusion, cell, count = counts["confusion"], deviations["confusion"] ** 2, len(sizes)
    recall, precision = (
        [
            proportion(right, summed - right, (cell + doubt / count, (count - 1) * cell))
            for right, summed in zip(confusion.diagonal(), confusion.sum(axis=axis), strict=True)
        ]
        for axis in (1, 0)
    )
    aucs = [
        _auc(*own, deviation=deviations["negatives"])
        for own in zip(curves, counts["negatives"], sizes.sum() - sizes, strict=True)
    ]
    overall["balanced_accuracy"] = mean_of_shares(recall, count)
    overall["macro_auc"] = mean_of_shares(aucs, count)
    is_readable = all(map(_readable, recall))
    shown = np.rint(confusion).clip(0).astype(int).tolist() if is_readable else None
    return overall, {"recall": recall, "precision": precision, "auc": aucs}, sizes, shown


def _auc(curves: Curves, negatives: Floats, others: float, *, deviation: float) -> Estimate:
    """Each of the `others` takes from the AUC the share of the class that scores lower."""
    beaten = curves.below(MIDDLES)
    # Above nearly all of the class there is little but noise.
    costs = beaten * (curves.weights @ beaten < _TOP) / np.sqrt(logistic(MIDDLES)) / others
    aucs = 1 - costs @ negatives
    mean = curves.weights @ aucs
    variance = curves.weights @ ((aucs - mean) ** 2 + deviation**2 * (costs**2).sum(axis=1))
    value, reach = float(np.clip(mean, 0, 1)), Z * math.sqrt(variance + _AUC_VARIANCE)
    return Estimate(value, max(value - reach, 0), min(value + reach, 1))


def _readable(found: Estimate | None) -> Estimate | None:
    return found if found and found.high - found.low <= _WIDEST_INTERVAL else None


def _as_metrics(
    overall: Mapping[str, Estimate | None],
    of_classes: Mapping[str, Sequence[Estimate]],
    sizes: Floats,
    confusion: Any,
    classes: Sequence[str],
) -> dict[str, Any]:
    """The keys of `metrics_of`. The accuracy is always given."""
    shown = {name: _readable(overall.get(name)) for name in ("balanced_accuracy", "macro_auc")}
    shown |= {"accuracy": overall["accuracy"], "log_loss": None}
    by_class = {
        name: {
            label: own
            for label, own in zip(classes, of_classes.get(name, ()), strict=False)
            if _readable(own)
        }
        for name in ("recall", "precision", "auc")
    }
    return {
        "patients": round(sizes.sum()),
        "class_counts": dict(zip(classes, map(round, sizes.tolist()), strict=True)),
        **{name: found and found.value for name, found in shown.items()},
        "calibration_error": None,
        **{
            name: {label: found[label].value if label in found else None for label in classes}
            for name, found in by_class.items()
        },
        "confusion": confusion,
        "intervals": {
            **{name: found and found.interval for name, found in shown.items()},
            **{
                name: {label: own.interval for label, own in found.items()}
                for name, found in by_class.items()
            },
        },
        "curves": {"roc": {}, "reliability": []},
    }
