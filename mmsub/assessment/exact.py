"""The assessment without differential privacy: one round for sharpness, and one for tallies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Shapes, softmax
from mmsub.assessment import distance
from mmsub.assessment.calibration import ALL, PLAIN_NAME, Assessment, Calibration, name_of
from mmsub.assessment.histograms import (
    EDGES,
    histogram_shapes,
    histograms_of,
    metrics_of,
    site_accuracy,
)
from mmsub.assessment.scoring import (
    HeldOutQuestion,
    assessed_combinations,
    check_reference,
    may_memorise,
    usual_size,
)
from mmsub.assessment.screening import ScreeningScores
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Kinds, Question, Scope, Steps, ask, together
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.learning.outputs import combination_names
from mmsub.learning.training import Training
from mmsub.study import Study

_GRID = np.geomspace(1 / 16, 16, 33)
# Precisions of the logarithm of the sharpness. Three patients carry about one unit.
_PULL_TO_ONE, _PULL_TO_SHARED = 4, 10


class Tallies(HeldOutQuestion):
    sharpness: tuple[float, ...]

    def shapes(self, study: Study) -> Shapes:
        shapes = histogram_shapes(len(study.classes))
        return {name: (len(self.combinations), *shape) for name, shape in shapes.items()}

    def answer(self, site: Site) -> Arrays:
        found = []
        for combination, sharpness in zip(self.combinations, self.sharpness, strict=True):
            logits, labels, _ = self.scored(site, combination)
            found.append(histograms_of(labels, softmax(sharpness * logits)))
        return {name: np.array([histograms[name] for histograms in found]) for name in found[0]}


class Distances(Question):
    """A histogram of how far the patients' inputs lie from the study-wide mean."""

    modality: str
    patients: int
    reference: Attached

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), self.patients)]

    def check(self, terms: Terms) -> None:
        check_reference(self.reference, self.modality, terms)

    def shapes(self, study: Study) -> Shapes:
        return {"histogram": (len(distance.EDGES) + 1,)}

    def answer(self, site: Site) -> Arrays:
        found = distance.distances(self.reference, site.cohort, self.modality)
        bins = np.searchsorted(distance.EDGES, found[site.cohort.rows[self.modality]])
        return {"histogram": np.bincount(bins, minlength=len(distance.EDGES) + 1)}


def assess_exactly(
    held_out: Mapping[str, ArrayBundle],
    fusion: ArrayBundle,
    references: Mapping[str, ArrayBundle],
    training: Training,
) -> Steps[Assessment]:
    study, combinations = training.study, assessed_combinations(training)
    fields = HeldOutQuestion.fields_for(held_out, fusion, training, combinations)

    def limit(name: str) -> Steps[ArrayBundle]:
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
    sharpness, thresholds, histograms = results["calibration"]
    names = [*(name_of(number, training.modalities) for number in combinations), PLAIN_NAME]
    found = {
        name: metrics_of(own, study.classes) for name, own in zip(names, histograms, strict=False)
    }
    calibration = Calibration(
        np.array(combinations), sharpness, thresholds, sharpness, usual_size(training)
    )
    return Assessment(calibration, results["references"], found, results["sites"])


def _calibrate(fields: dict[str, Any], study: Study) -> Steps[tuple[Floats, Floats, list[Arrays]]]:
    """The sharpness, the thresholds and the tallies of each combination."""
    sharpness = least_loss((yield from ask(LossSlopes(**fields)))["slopes"])
    total = yield from ask(Tallies(**fields, sharpness=tuple(sharpness)))
    return sharpness, conformal_thresholds(total["positives"], study.coverage), _rows(total)


def _calibrate_warily(
    fields: dict[str, Any], study: Study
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


class LossSlopes(HeldOutQuestion):
    """At each sharpness: the slope of the log-loss, and the confidence. Also the right calls."""

    def shapes(self, study: Study) -> Shapes:
        count = len(self.combinations)
        return {"slopes": (count, len(_GRID)), "confidence": (count, len(_GRID)), "right": (count,)}

    def answer(self, site: Site) -> Arrays:
        sums = {name: np.zeros(shape) for name, shape in self.shapes(site.study).items()}
        for row, combination in enumerate(self.combinations):
            logits, labels, _ = self.scored(site, combination)
            if not len(labels):
                continue
            gaps = logits.T - logits.max(axis=1)
            odds = np.exp(_GRID[:, None, None] * gaps)
            confidence = 1 / odds.sum(axis=1)
            expected = np.vecdot((odds * gaps).sum(axis=1), confidence)
            sums["slopes"][row] = expected - gaps[labels, np.arange(len(labels))].sum()
            sums["confidence"][row] = confidence.sum(axis=1)
            sums["right"][row] = (logits.argmax(axis=1) == labels).sum()
        return sums


def least_loss(slopes: Floats) -> Floats:
    """The first row is for all patients, and the others are pulled towards its sharpness."""

    def root(row: Floats, start: float, pull: float) -> float:
        return _where(row + pull * np.log(_GRID / start) / _GRID, 0)

    shared = root(slopes[0], 1, _PULL_TO_ONE)
    return np.array([shared, *(root(row, shared, _PULL_TO_SHARED) for row in slopes[1:])])


def matching(confidence: Floats, right: Floats) -> Floats:
    """The sharpness at which each row's summed confidence is its number of `right` calls."""
    return np.array([_where(*row) for row in zip(confidence, right, strict=True)])


def _where(rising: Floats, value: float) -> float:
    return float(np.exp(np.interp(value, np.maximum.accumulate(rising), np.log(_GRID))))


class OwnFigures(HeldOutQuestion):
    """Each of `sites` fills its own place, unless its held-out patients are below the floor."""

    sites: tuple[str, ...]
    only_right_calls: bool

    def singles_out(self) -> tuple[str, ...]:
        return self.sites

    def shapes(self, study: Study) -> Shapes:
        return {"patients": (len(self.sites),)}

    def answer(self, site: Site) -> Arrays:
        counts = np.zeros(len(self.sites))
        logits, labels, _ = self.scored(site, ALL)
        if site.name in self.sites and len(labels) >= site.study.privacy.min_patients:
            right = (logits.argmax(axis=1) == labels).sum()
            counts[self.sites.index(site.name)] = right if self.only_right_calls else len(labels)
        return {"patients": counts}


EXACT_QUESTIONS: Kinds = (LossSlopes, Tallies, Distances, ScreeningScores, OwnFigures)


def ask_own_figures(
    held_out: Mapping[str, ArrayBundle],
    fusion: ArrayBundle,
    training: Training,
    combinations: Sequence[int],
) -> Steps[dict[str, dict[str, Any]]]:
    fields = HeldOutQuestion.fields_for(held_out, fusion, training, (ALL,))

    def count(sites: Sequence[str], *, only_right_calls: bool) -> Steps[dict[str, int]]:
        if not sites:
            return {}
        question = OwnFigures(**fields, sites=tuple(sites), only_right_calls=only_right_calls)
        return dict(zip(sites, map(round, (yield from ask(question))["patients"]), strict=True))

    willing = [name for name, card in training.roster.cards.items() if card.shares_own_metrics]
    willing = _leaving_enough_sites(willing, training, combinations)
    sizes = yield from count(willing, only_right_calls=False)
    shown = sorted((name for name in sizes if sizes[name]), key=sizes.__getitem__)
    everyone, floor = training.inventory.held_out_with(ALL), training.study.privacy.min_patients
    # The rest is the total less those shown. Any one of those is enough to lift it to the floor.
    if 0 < everyone - sum(sizes.values()) < floor:
        shown = shown[1:]
    shown = _leaving_enough_sites(shown, training, combinations)
    right = yield from count(shown, only_right_calls=True)
    return {name: site_accuracy(right[name], sizes[name]) for name in shown}


def _leaving_enough_sites(
    shown: Sequence[str], training: Training, combinations: Sequence[int]
) -> list[str]:
    """Drop sites, from the first, until subtracting them from a total exposes none of the rest."""
    roster, kept = training.roster, dict.fromkeys(shown)
    covers = [set(roster.holders(combination_names(n, training.modalities))) for n in combinations]

    def exposes(cover: set[str]) -> bool:
        rest = cover - kept.keys()
        return rest != cover and any(roster.cards[name].min_sites > len(rest) for name in rest)

    while exposed := next(filter(exposes, covers), None):
        del kept[next(name for name in kept if name in exposed)]
    return list(kept)
