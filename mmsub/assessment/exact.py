"""The assessment without differential privacy: one round for sharpness, and one for tallies."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mmsub.assessment import distance
from mmsub.assessment.calibration import Calibration
from mmsub.assessment.figures import figures
from mmsub.assessment.own_figures import ask_own_figures
from mmsub.assessment.result import PLAIN_NAME, Assessment, name_of
from mmsub.assessment.scoring import (
    HeldOutQuestion,
    assessed_combinations,
    may_memorise,
    usual_size,
)
from mmsub.assessment.slopes import LossSlopes, least_loss, matching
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

    def limit(name: str) -> Steps[Parcel]:
        patients = training.inventory.patients(name)
        question = Distances(modality=name, patients=patients, reference=references[name])
        histogram = (yield from ask(question))["histogram"]
        return distance.with_limit(references[name], distance.limit_from(histogram))

    work: dict[str, Steps] = {
        "calibration": (_calibrate_warily if may_memorise(study) else _calibrate)(fields, study),
        "references": together({name: limit(name) for name in references}),
        "sites": ask_own_figures(held_out, fusion, training, combinations),
    }
    results = yield from together(work)
    sharpness, thresholds, tallies = results["calibration"]
    names = [*(name_of(number, training.modalities) for number in combinations), PLAIN_NAME]
    found = {name: figures(own, study.classes) for name, own in zip(names, tallies, strict=False)}
    calibration = Calibration(
        np.array(combinations), sharpness, thresholds, sharpness, usual_size(training)
    )
    return Assessment(calibration, results["references"], found, results["sites"])


def _calibrate(
    fields: dict[str, Any], study: "Study"
) -> Steps[tuple[Floats, Floats, list[Arrays]]]:
    """The sharpness, the thresholds and the tallies of each combination."""
    sharpness = least_loss((yield from ask(LossSlopes(**fields)))["slopes"])
    total = yield from ask(Tallies(**fields, sharpness=tuple(sharpness)))
    return sharpness, conformal_thresholds(total["positives"], study.coverage), _rows(total)


def _calibrate_warily(
    fields: dict[str, Any], study: "Study"
) -> Steps[tuple[Floats, Floats, list[Arrays]]]:
    """For a fusion that may know the held-out patients' labels by heart.

    A plain sum of the modalities cannot. So the fusion is made no surer than that sum is right, and
    puts each class in at least as many sets. The sum's tallies for all patients come last.
    """
    own, plain = yield [LossSlopes(**fields), LossSlopes(**fields, plain=True)]
    sharpness = np.minimum(least_loss(own["slopes"]), matching(own["confidence"], plain["right"]))
    own, plain = yield [
        Tallies(**fields, sharpness=tuple(sharpness)),
        Tallies(**fields, sharpness=tuple(least_loss(plain["slopes"])), plain=True),
    ]
    thresholds, of_plain = (
        conformal_thresholds(t["positives"], study.coverage) for t in (own, plain)
    )
    for at in np.ndindex(thresholds.shape):
        left_out = np.interp(of_plain[at], EDGES, _running(plain["everyone"][at]))
        as_wide = np.interp(left_out, _running(own["everyone"][at]), EDGES) if left_out else 0
        thresholds[at] = min(thresholds[at], as_wide)
    return sharpness, thresholds, [*_rows(own), _rows(plain)[0]]


def _rows(total: Arrays) -> list[Arrays]:
    return [dict(zip(total, row, strict=True)) for row in zip(*total.values(), strict=True)]


def _running(histogram: Floats) -> Floats:
    """The patients below each of `EDGES`."""
    return np.append(0, histogram.cumsum())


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
            thresholds[at] = np.interp(rank - 0.5, _running(positives[at]), EDGES)
    return thresholds
