"""The assessment without differential privacy: one round for sharpness, and one for tallies."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from mmsub.assessment import distance
from mmsub.assessment.calibration import Calibration
from mmsub.assessment.figures import figures
from mmsub.assessment.own_figures import ask_own_figures
from mmsub.assessment.result import Assessment, name_of
from mmsub.assessment.scoring import HeldOutQuestion, assessed_combinations, usual_size
from mmsub.assessment.tallies import EDGES, tally, tally_shapes
from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.steps import Steps, ask, together
from mmsub.parcel import Parcel
from mmsub.probabilities import softmax
from mmsub.training import Training
from mmsub.types import Arrays, Floats, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study

_SHARPNESS = np.geomspace(1 / 16, 16, 33)
# Precisions of the logarithm of the sharpness. Three patients carry about one unit.
_PULL_TO_ONE, _PULL_TO_SHARED = 4, 10


class LossSlopes(HeldOutQuestion):
    """The slope of the log-loss in the sharpness, on a grid: one round finds its minimum."""

    def shapes(self, study: "Study") -> Shapes:
        return {"slopes": (len(self.combinations), len(_SHARPNESS))}

    def answer(self, site: "Site") -> Arrays:
        slopes = []
        for combination in self.combinations:
            logits, labels, _ = self.scored(site, combination)
            # The logits are at most zero, and the largest is near it, so nothing overflows.
            odds = np.exp(_SHARPNESS[:, None, None] * logits.T)
            expected = (odds * logits.T).sum(axis=1) / odds.sum(axis=1)
            slopes.append(expected.sum(axis=1) - logits[np.arange(len(labels)), labels].sum())
        return {"slopes": np.array(slopes)}


class Tallies(HeldOutQuestion):
    sharpness: tuple[float, ...]

    def shapes(self, study: "Study") -> Shapes:
        shapes = tally_shapes(len(study.classes))
        return {name: (len(self.combinations), *shape) for name, shape in shapes.items()}

    def answer(self, site: "Site") -> Arrays:
        found = []
        for combination, sharpness in zip(self.combinations, self.sharpness, strict=True):
            logits, labels, _ = self.scored(site, combination)
            found.append(tally(labels, softmax(sharpness * logits)))
        return {name: np.array([tallies[name] for tallies in found]) for name in found[0]}


class Distances(Question):
    """A histogram of how far the patients' inputs lie from the study-wide mean."""

    modality: str
    patients: int
    reference: Attached

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), self.patients)]

    def shapes(self, study: "Study") -> Shapes:
        return {"histogram": (len(distance.EDGES) + 1,)}

    def answer(self, site: "Site") -> Arrays:
        found = distance.distances(self.reference, site.cohort, self.modality)
        bins = np.searchsorted(distance.EDGES, found[site.cohort.rows[self.modality]])
        return {"histogram": np.bincount(bins, minlength=len(distance.EDGES) + 1)}


def assess_exactly(
    held_out: Mapping[str, Parcel],
    fusion: Parcel,
    references: Mapping[str, Parcel],
    training: Training,
) -> Steps[Assessment]:
    study, combinations = training.study, assessed_combinations(training)
    fields = HeldOutQuestion.fields_for(held_out, fusion, training, combinations)

    def calibrate() -> Steps[tuple[Floats, Arrays]]:
        slopes = (yield from ask(LossSlopes(**fields)))["slopes"]
        shared = _best_sharpness(slopes[0], 1, _PULL_TO_ONE)
        own = [_best_sharpness(row, shared, _PULL_TO_SHARED) for row in slopes[1:]]
        total = yield from ask(Tallies(**fields, sharpness=(shared, *own)))
        return np.array([shared, *own]), total

    def limit(name: str) -> Steps[Parcel]:
        patients = training.inventory.patients(name)
        question = Distances(modality=name, patients=patients, reference=references[name])
        histogram = (yield from ask(question))["histogram"]
        return distance.with_limit(references[name], distance.limit_from(histogram))

    work: dict[str, Steps] = {
        "calibration": calibrate(),
        "references": together({name: limit(name) for name in references}),
        "sites": ask_own_figures(held_out, fusion, training, combinations),
    }
    results = yield from together(work)
    sharpness, total = results["calibration"]
    thresholds = conformal_thresholds(total["positives"], study.coverage)
    found = {
        name_of(combination, training.modalities): figures(
            {name: values[row] for name, values in total.items()}, study.classes
        )
        for row, combination in enumerate(combinations)
    }
    calibration = Calibration(
        np.array(combinations), sharpness, thresholds, sharpness, usual_size(training)
    )
    return Assessment(calibration, results["references"], found, results["sites"])


def conformal_thresholds(positives: Floats, coverage: float) -> Floats:
    """The conformal quantile of each histogram on the last axis.

    It is interpolated between ranks and inside a bin: rounding both down adds a point of coverage
    that nobody asked for. A class with too few patients to have one gets zero, and is in every set.
    """
    thresholds = np.zeros(positives.shape[:-1])
    for at in np.ndindex(thresholds.shape):
        rank = round((1 - coverage) * (positives[at].sum() + 1), 9)
        if rank >= 1:
            # The patient of rank k stands in the middle of the kth unit of the running count.
            thresholds[at] = np.interp(rank - 0.5, [0, *positives[at].cumsum()], EDGES)
    return thresholds


def _best_sharpness(slopes: Floats, start: float, pull: float) -> float:
    pulled = slopes + pull * np.log(_SHARPNESS / start) / _SHARPNESS
    return float(np.exp(np.interp(0, np.maximum.accumulate(pulled), np.log(_SHARPNESS))))
