"""What a survey asks: patients by class and modality, and how each modality's values lie."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Mask, Shapes
from mmsub._util.files import replacing
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, PatientSum, Question, Scope
from mmsub.federation.site import Site
from mmsub.federation.terms import Spec, Terms
from mmsub.study import Study

MISSING, OUTSIDE = "missing", "outside the study's range"
# A modality without fields is tallied as a whole, under this name.
WHOLE = "all values"
# Where a site keeps the totals until it has compared its own patients with them.
PENDING = "pending.safetensors"
# As shares of a field's range. Fractions given for percentages all land in the first bin.
_EDGES = np.array([0, 0.02, 0.25, 0.5, 0.75, 1])


class SurveyCounts(PatientSum):
    """A row of classes for each of the study's modalities, and last one for any."""

    batched = True

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def check(self, terms: Terms) -> None:
        """It brings nothing."""

    def shapes(self, study: Study) -> Shapes:
        return {"patients": (len(study.modalities) + 1, len(study.classes))}

    def sensitivity(self) -> float:
        return 1

    @staticmethod
    def scale(study: Study) -> float:
        return (len(study.modalities) + 1) ** -0.5

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        study, present = site.study, site.cohort.present(tuple(site.study.modalities))[chosen]
        classes = site.cohort.labels[chosen, None] == np.arange(len(study.classes))
        counted = np.column_stack([present, present.any(axis=1)])
        parts = [classes & has[:, None] for has in counted.T]
        yield self.scale(study) * np.hstack(parts)


class SurveyValues(PatientSum):
    """For each field of a modality, the patients in each of its `cells`."""

    batched = True

    modality: str

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), None)]

    def check(self, terms: Terms) -> None:
        terms.require(terms.holds(self.modality), "this modality")

    def shapes(self, study: Study) -> Shapes:
        return {name: (len(own),) for name, own in cells(study, self.modality).items()}

    def sensitivity(self) -> float:
        return 1

    def scale(self, study: Study) -> float:
        return len(self.shapes(study)) ** -0.5

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        features = site.inputs(self.modality).features[chosen[site.cohort.rows[self.modality]]]
        parts = tallies(site.study, self.modality, features)
        yield self.scale(site.study) * np.hstack(list(parts.values()))


class SurveyTotals(Question):
    """Hands each site the totals of the values, and the noise in them, for its own report."""

    reads_patients = False

    totals: Attached

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def shapes(self, study: Study) -> Shapes:
        return {}

    def check(self, terms: Terms) -> None:
        specs = {}
        for name in terms.study.modalities:
            if name in self.totals:
                specs[name] = Spec((SurveyValues(modality=name).size(terms.study) + 1,))
        terms.bundle(self.totals, specs, {})

    def keep(self, site: Site) -> None:
        if site.folder:
            with replacing(site.folder / PENDING) as temporary:
                self.totals.save(temporary)

    def answer(self, site: Site) -> Arrays:
        return {}

    @classmethod
    def of(cls, values: dict[str, Arrays], deviations: dict[str, float]) -> SurveyTotals:
        arrays = {
            name: np.hstack([*own.values(), deviations[name]]) for name, own in values.items()
        }
        return cls(totals=ArrayBundle(arrays))


def fields_of(study: Study, modality: str) -> dict[str, slice]:
    section: Any = study.modalities[modality]
    return section.field_columns() if hasattr(section, "field_columns") else {}


def cells(study: Study, modality: str) -> dict[str, list[str]]:
    """For each field, the names of its cells. `MISSING` is the first."""
    section: Any = study.modalities[modality]
    if not (fields := fields_of(study, modality)):
        return {WHOLE: [MISSING, OUTSIDE]}
    return {name: [MISSING, *_bins(section.fields[name])[0]] for name in fields}


def _bins(field: Any) -> tuple[list[str], Floats | None]:
    """A clinical field's cells, and the cuts between them unless each has a feature of its own."""
    if field.type == "categorical":
        return list(field.categories), None
    if field.type == "ordinal" and not field.range:
        named = dict(sorted((field.encode(name)[0], name) for name in field.categories))
        return list(named.values()), np.array([sum(pair) / 2 for pair in pairwise(named)])
    edges = np.interp(_EDGES, (0, 1), field.range)
    return [f"{low:.3g} to {high:.3g}" for low, high in pairwise(edges)], edges[1:-1]


def tallies(study: Study, modality: str, features: Floats) -> Arrays:
    """For each field, patients by its `cells`. A patient's part in a field adds up to at most 1."""
    section: Any = study.modalities[modality]
    missing = np.isnan(features)
    if not (fields := fields_of(study, modality)):
        ranges = section.feature_ranges()
        low, high = (-math.inf, math.inf) if ranges is None else np.asarray(ranges).T
        outside = (features < low) | (features > high)
        return {WHOLE: np.column_stack([missing.mean(axis=1), outside.mean(axis=1)])}
    found = {}
    for name, columns in fields.items():
        own, lacking = features[:, columns] == 1, missing[:, columns.start, None]
        if (cuts := _bins(section.fields[name])[1]) is not None:
            own = np.searchsorted(cuts, features[:, columns]) == np.arange(len(cuts) + 1)
        found[name] = np.hstack([lacking, own & ~lacking]).astype(np.float64)
    return found
