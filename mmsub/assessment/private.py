"""The assessment under differential privacy: one noisy release of coarse counts.

A rare class has a dozen held-out patients, and the noise hides the one or two that a conformal
quantile rests on. So the thresholds come mainly from the histogram over all patients: where 40
have a probability near 0.05, two of them are expected to be of the class. That trusts the
probabilities, so the labels can only lower a threshold, and the noise lowers it further.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers, Mask, Shapes, softmax
from mmsub.assessment import distance
from mmsub.assessment.calibration import Assessment, Calibration, name_of
from mmsub.assessment.histograms import metrics_of
from mmsub.assessment.scoring import (
    HeldOutQuestion,
    assessed_combinations,
    check_reference,
    usual_size,
)
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, PatientSum, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.learning.training import Training
from mmsub.study import Study

_EDGES = np.array([0, 0.03, 0.08, 0.16, 0.3, 0.5, 0.75, 1])
_MIDDLES = (_EDGES[:-1] + _EDGES[1:]) / 2
# How the squared sensitivity of a combination is shared. Each part of a row has at most length one.
_SHARES = {"confusion": 0.25, "positives": 0.25, "everyone": 0.3, "gap": 0.15, "rise": 0.05}
_DISTANCE_SHARE = 0.05
# Doubling the sharpness raises the confidence by about 0.15, and seldom by more than this.
_LARGEST_RISE = 0.35
# What is expected of the sharpness beforehand, in doublings, and of one patient's gap.
_SHARPNESS_VARIANCE, _GAP_VARIANCE = 0.5, 0.16
_LIMIT_IN_MEAN_DISTANCES = 2
_PATIENTS_PER_BLOCK = 1024


class PrivateTallies(HeldOutQuestion, PatientSum):
    """Half of a row is for `ALL`, and the other combinations share the rest.

    `gap` is the confidence less the accuracy, and `rise` what twice the sharpness adds to it.
    """

    batched = True

    references: dict[str, Attached]

    def check(self, terms: Terms) -> None:
        super().check(terms)
        for name, reference in self.references.items():
            check_reference(reference, name, terms)

    def shapes(self, study: Study) -> Shapes:
        count, classes, bins = len(self.combinations), len(study.classes), len(_MIDDLES)
        return {
            "confusion": (count, classes, classes),
            "positives": (count, classes, bins),
            "everyone": (count, classes, bins),
            "gap": (count,),
            "rise": (count,),
            "distances": (len(self.references),),
        }

    def sensitivity(self) -> float:
        return 1

    def scales(self, study: Study) -> Arrays:
        """The factor on each array, for each combination or modality."""
        others = len(self.combinations) - 1
        shares = np.array([1, *[1 / max(others, 1)] * others]) / (2 if others else 1)
        lengths = {"everyone": math.sqrt(len(study.classes)), "rise": _LARGEST_RISE}
        scales = {
            name: np.sqrt(shares * share * (1 - _DISTANCE_SHARE)) / lengths.get(name, 1)
            for name, share in _SHARES.items()
        }
        modalities = len(self.references)
        return scales | {
            "distances": np.full(modalities, _DISTANCE_SHARE / max(modalities, 1)) ** 0.5
        }

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        shapes, scales = self.shapes(site.study), self.scales(site.study)
        far = [distance.distances(ref, site.cohort, name) for name, ref in self.references.items()]
        picked = np.flatnonzero(chosen)
        for start in range(0, len(picked), _PATIENTS_PER_BLOCK):
            block = picked[start : start + _PATIENTS_PER_BLOCK]
            parts = {name: np.zeros((len(block), *shape)) for name, shape in shapes.items()}
            for column, combination in enumerate(self.combinations):
                logits, labels, rows = self.scored(site, combination)
                inside = np.isin(rows, block)
                at = np.searchsorted(block, rows[inside])
                for name, values in _patient_parts(logits[inside], labels[inside]).items():
                    parts[name][at, column] = values * scales[name][column]
            for column, found in enumerate(far):
                scale = scales["distances"][column]
                parts["distances"][:, column] = np.nan_to_num(found[block]).clip(max=1) * scale
            yield np.hstack([part.reshape(len(block), -1) for part in parts.values()])


def _patient_parts(logits: Floats, labels: Integers) -> Arrays:
    probabilities, classes = softmax(logits), np.arange(logits.shape[1])
    predicted, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    own = (labels[:, None] == classes)[..., None]
    bins = np.searchsorted(_EDGES[1:-1], probabilities)[..., None] == np.arange(len(_MIDDLES))
    return {
        "confusion": own & (predicted[:, None] == classes)[:, None],
        "positives": own & bins,
        "everyone": bins,
        "gap": confidence - (predicted == labels),
        "rise": (softmax(2 * logits).max(axis=1) - confidence).clip(0, _LARGEST_RISE),
    }


def assess_privately(
    held_out: Mapping[str, ArrayBundle],
    fusion: ArrayBundle,
    references: Mapping[str, ArrayBundle],
    training: Training,
) -> Steps[Assessment]:
    study, noise = training.study, training.noise["assessment"]
    combinations = tuple(n for n in assessed_combinations(training) if n.bit_count() <= 1)
    fields = HeldOutQuestion.fields_for(held_out, fusion, training, combinations)
    question = PrivateTallies(**fields, references=dict(references), noise=noise)
    total, scales = (yield from ask(question)), question.scales(study)

    sharpness, thresholds, found = [], [], {}
    for row, (combination, patients) in enumerate(
        zip(combinations, question.patients, strict=True)
    ):
        counts = {name: total[name][row] / scales[name][row] for name in _SHARES}
        deviations = {name: noise.multiplier / scales[name][row] for name in _SHARES}
        sharpness.append(_sharpness(counts, deviations["gap"], patients))
        thresholds.append(_thresholds(counts, deviations, study.coverage))
        seen, own = counts["everyone"].sum(axis=0), counts["positives"].sum(axis=0)
        counts["reliability"] = np.array([seen, seen * _MIDDLES, own])
        found[name_of(combination, training.modalities)] = metrics_of(
            counts, study.classes, deviations
        )

    limited = {}
    for column, name in enumerate(references):
        expected = training.inventory.patients(name) / study.inner_folds
        # Raised by the noise, because a limit that is too low would flag everybody.
        summed = max(total["distances"][column], 0) + 1.5 * noise.multiplier
        mean = summed / scales["distances"][column] / expected
        limited[name] = distance.with_limit(references[name], _LIMIT_IN_MEAN_DISTANCES * mean)
    calibration = Calibration(
        np.array(combinations),
        np.array(sharpness),
        np.array(thresholds),
        np.ones(len(sharpness)),
        usual_size(training),
    )
    return Assessment(calibration, limited, found)


def _sharpness(counts: Arrays, deviation: float, patients: int) -> float:
    """Make the mean confidence the accuracy, as far as the noise and the few patients allow."""
    rise = np.clip(counts["rise"], 0.1 * patients, 0.2 * patients)
    variance = deviation**2 + _GAP_VARIANCE * patients
    return float(2 ** (-counts["gap"] * rise / (rise**2 + variance / _SHARPNESS_VARIANCE)))


def _thresholds(counts: Arrays, deviations: Mapping[str, float], coverage: float) -> Floats:
    """For each class, the probability below which its allowed misses are used up."""
    expected = (counts["everyone"] * _MIDDLES).cumsum(axis=1)
    expected += deviations["everyone"] * np.sqrt((_MIDDLES**2).cumsum())
    seen = counts["positives"].cumsum(axis=1)
    seen -= deviations["positives"] * np.sqrt(np.arange(1, len(_MIDDLES) + 1))
    missed = np.maximum.accumulate(np.maximum(expected, seen).clip(1e-6), axis=1)
    sizes = (counts["confusion"].sum(axis=1) + counts["everyone"] @ _MIDDLES) / 2
    allowed = (1 - coverage) * sizes
    return np.array(
        [np.interp(most, [0, *below], _EDGES) for most, below in zip(allowed, missed, strict=True)]
    )
