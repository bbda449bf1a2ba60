"""What sites are asked about a finished model: exact tallies, or one noisy release."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers, Mask, Shapes
from mmsub.assessment.calibration import ALL, Calibration
from mmsub.assessment.distance import distances
from mmsub.assessment.histograms import (
    EDGES,
    bins_of,
    histogram_shapes,
    histograms_of,
    own_cuts,
    set_counts,
)
from mmsub.assessment.reliability import binned_log_odds
from mmsub.assessment.scoring import seen_with
from mmsub.federation.question import Attached, PatientSum, Question, Scope
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.learning.base import compute_outputs
from mmsub.learning.outputs import Outputs, combination_names
from mmsub.study import Study
from mmsub.trained.calls import Calls, make_calls
from mmsub.trained.model_folder import FusedModel
from mmsub.trained.sizes import check_sizes

PRIVATE_EDGES = np.array([0, 0.03, 0.08, 0.16, 0.3, 0.5, 0.75, 1])
# How a patient's squared sensitivity is shared.
_SHARES = {
    "confusion": 0.35,
    "positives": 0.2,
    "everyone": 0.2,
    "covered": 0.15,
    "set_sizes": 0.02,
    "uncertain": 0.02,
    "unusual": 0.03,
    "distances": 0.03,
}
# A distance counts in multiples of its modality's limit, and up to this many.
_FARTHEST = 2


def outputs_at(site: Site, model: FusedModel) -> tuple[Outputs, dict[str, Floats]]:
    """The outputs for a site's patients, and their inputs' distances in multiples of the limit."""

    def compute() -> tuple[Outputs, dict[str, Floats]]:
        cohort = model.screen(site.cohort, refuse=False)
        far: dict[str, Floats] = {
            name: np.nan_to_num(distances(reference, cohort, name) / reference["limit"])
            for name, reference in model.references.items()
        }
        return compute_outputs(site.study, model.modalities, cohort), far

    bundles = (*model.modalities.items(), *model.references.items())
    return site.cached(("validated", *((name, bundle.digest) for name, bundle in bundles)), compute)


class ModelQuestion(Question):
    """About the `patients` who have at least `combination`, seen with only that."""

    modalities: dict[str, Attached]
    fusion: Attached
    calibration: Attached
    references: dict[str, Attached]
    combination: int = ALL
    patients: int

    @staticmethod
    def fields_for(model: FusedModel) -> dict[str, Any]:
        return {
            "modalities": dict(model.modalities),
            "fusion": model.fusion,
            "calibration": model.calibration.bundle(),
            "references": dict(model.references),
        }

    def scopes(self) -> list[Scope]:
        return [Scope(combination_names(self.combination, tuple(self.modalities)), self.patients)]

    def check(self, terms: Terms) -> None:
        names = self.modalities.keys()
        terms.require(
            self.references.keys() <= names <= terms.study.modalities.keys(), "these modalities"
        )
        singles = (1 << bit for bit in range(len(names)))
        terms.require(self.combination in (ALL, *singles), "this combination")
        digests = {name: bundle.digest for name, bundle in self.modalities.items()}
        terms.require(digests == terms.agreement.reused, "this model")
        check_sizes(self.modalities, self.fusion, self.calibration, self.references, terms)
        terms.require(terms.agreement.model in (None, self.model(terms.study).digest), "this model")

    def model(self, study: Study) -> FusedModel:
        calibration = Calibration.from_bundle(self.calibration)
        return FusedModel(study, {}, self.modalities, self.fusion, calibration, self.references)

    def called(self, site: Site) -> tuple[Integers, Calls, Arrays]:
        """The patients' rows and calls, and for each of `references` how far their inputs lie."""
        model = self.model(site.study)
        outputs, far = outputs_at(site, model)
        rows, seen = seen_with(outputs, self.combination)
        calls = make_calls(model, seen, {name: found[rows] > 1 for name, found in far.items()})
        relative = np.zeros((len(rows), len(far)))
        if self.combination == ALL:
            for column, found in enumerate(far.values()):
                relative[:, column] = found[rows].clip(max=_FARTHEST)
        return rows, calls, {"unusual": relative > 1, "distances": relative}

    def _other_shapes(self, classes: int) -> Shapes:
        by_modality = dict.fromkeys(("unusual", "distances"), (len(self.references),))
        return {"covered": (classes, 2), "set_sizes": (), "uncertain": (), **by_modality}


class ValidationTallies(ModelQuestion):
    def shapes(self, study: Study) -> Shapes:
        shapes = histogram_shapes(len(study.classes), self.bins())
        return shapes | {"log_odds": shapes["everyone"]} | self._other_shapes(len(study.classes))

    def bins(self) -> int:
        return len(EDGES) - 1

    def cuts(self, probabilities: Floats) -> Floats:
        return EDGES[1:-1]

    def answer(self, site: Site) -> Arrays:
        rows, calls, far = self.called(site)
        labels, cuts = site.cohort.labels[rows], self.cuts(calls.probabilities)
        return {
            **histograms_of(labels, calls.probabilities, cuts),
            "log_odds": binned_log_odds(calls.probabilities, cuts),
            **set_counts(labels, calls.sets, calls.uncertain),
            **{name: values.sum(axis=0) for name, values in far.items()},
        }


class OwnTallies(ValidationTallies):
    """A bin for each patient, so exact figures. No job lists it, so no gate answers it."""

    def bins(self) -> int:
        return self.patients

    def cuts(self, probabilities: Floats) -> Floats:
        return own_cuts(probabilities)


class PrivateValidation(ModelQuestion, PatientSum):
    """Coarse counts, each multiplied by its entry in `scales`."""

    def shapes(self, study: Study) -> Shapes:
        classes = len(study.classes)
        binned = dict.fromkeys(("positives", "everyone"), (classes, len(PRIVATE_EDGES) - 1))
        return {"confusion": (classes, classes), **binned, **self._other_shapes(classes)}

    def sensitivity(self) -> float:
        return 1

    def scales(self, study: Study) -> dict[str, float]:
        classes, spread = len(study.classes), math.sqrt(max(len(self.references), 1))
        longest = {"everyone": math.sqrt(classes), "set_sizes": classes}
        longest |= {"unusual": spread, "distances": _FARTHEST * spread}
        return {name: math.sqrt(share) / longest.get(name, 1) for name, share in _SHARES.items()}

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        rows, calls, far = self.called(site)
        labels, classes = site.cohort.labels[rows], np.arange(len(site.study.classes))
        own = (labels[:, None] == classes)[..., None]
        bins = bins_of(calls.probabilities, PRIVATE_EDGES[1:-1])[..., None]
        binned = bins == np.arange(len(PRIVATE_EDGES) - 1)
        parts = {
            "confusion": own & (calls.probabilities.argmax(axis=1)[:, None, None] == classes),
            "positives": own & binned,
            "everyone": binned,
            "covered": own & np.stack([calls.sets, ~calls.sets], axis=2),
            "set_sizes": calls.sets.sum(axis=1),
            "uncertain": calls.uncertain,
            **far,
        }
        scales = self.scales(site.study)
        blocks = [
            scales[name] * parts[name].reshape(len(rows), math.prod(shape))
            for name, shape in self.shapes(site.study).items()
        ]
        yield np.hstack(blocks)[chosen[rows]]
