"""The one Gram matrix of a modality: it preconditions the solver, and fills missing values.

Counting is not enough to hide a rare category: the other categories still add up to one for all
but its few patients. So whole-number features are jittered in the Gram matrix, and one that the
others give for all but a few patients is dropped before any gradient is asked.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmsub.federation.question import Attached
from mmsub.federation.steps import Steps, ask
from mmsub.folds import patient_hashes
from mmsub.linear.scaling import standardise
from mmsub.linear.statistics import ModalityQuestion, fit_scaling
from mmsub.parcel import Parcel
from mmsub.training import Training
from mmsub.types import Arrays, Floats, Mask, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study

# Summed over all patients, the jitter is this many times one patient's part.
_JITTER = 3
_PATIENTS_PER_PROBE = 10
_MOST_PROBES = 64
# Correlations from unlike subsets of patients are noisy.
_FILL_RIDGE = 0.1


class _GramQuestion(ModalityQuestion):
    scaling: Attached

    def scores(self, site: "Site") -> Floats:
        """The jitter is drawn from the ID, so that it does not depend on the site.

        It need not be secret: it enters the total multiplied by the other patients' features.
        """
        inputs, jitter = site.inputs(self.modality), self.scaling["jitter"]
        scores = standardise(self.scaling, inputs.features)
        if jitter.any():
            seeds = patient_hashes(inputs.patients, seed=site.study.seed, purpose=self.modality)
            for row, seed in zip(scores, seeds, strict=True):
                row += jitter * np.random.default_rng(seed).standard_normal(len(jitter))
        return np.nan_to_num(scores)


class Gram(_GramQuestion):
    """The upper triangle, without the entries that too few patients make up."""

    def shapes(self, study: "Study") -> Shapes:
        return {"products": (int(self.scaling["released"].sum()),)}

    def answer(self, site: "Site") -> Arrays:
        scores = self.scores(site)
        return {"products": (scores.T @ scores)[self.scaling["released"]]}


class GramSketch(_GramQuestion):
    """The Gram matrix times a few probes: its main directions, and too few to span a patient."""

    def shapes(self, study: "Study") -> Shapes:
        return {"products": self.scaling["probes"].shape}

    def answer(self, site: "Site") -> Arrays:
        scores = self.scores(site)
        return {"products": scores.T @ (scores @ self.scaling["probes"])}


@dataclass(frozen=True)
class Spectrum:
    """The main directions of the z-scores, their variances, and the variance of any other."""

    directions: Floats
    variances: Floats
    remainder: float


def fit_statistics(modality: str, training: Training) -> Steps[tuple[Parcel, Spectrum]]:
    """What `prepare` takes, and the spectrum that preconditions the solver."""
    scaling, pairs = yield from fit_scaling(modality, training)
    floor, patients = training.study.privacy.min_patients, training.inventory.patients(modality)
    whole = scaling.pop("whole")
    jitter = whole * _JITTER / np.sqrt(patients) / scaling["scale"]
    if not pairs.size:
        spectrum = yield from _sketch_spectrum(modality, patients, {**scaling, "jitter": jitter})
        return Parcel(scaling), spectrum

    released = np.triu(pairs >= floor)
    question = Gram(
        modality=modality,
        patients=int(pairs[released].min()),
        scaling=Parcel({**scaling, "jitter": jitter, "released": released}),
    )
    gram = np.zeros_like(pairs)
    gram[released] = (yield from ask(question))["products"]
    gram += np.triu(gram, k=1).T - np.diag(jitter**2 * pairs.diagonal())

    kept = _distinct(gram * np.outer(scaling["scale"], scaling["scale"]), whole, floor=floor)
    variances, directions = np.linalg.eigh((gram / pairs.clip(1))[np.ix_(kept, kept)])
    variances = variances.clip(0)
    scaling = {name: values[kept] for name, values in scaling.items()}
    scaling["precision"] = directions / (variances + _FILL_RIDGE) @ directions.T
    return Parcel(scaling), Spectrum(directions, variances, 0)


def _distinct(scatter: Floats, whole: Mask, *, floor: int) -> Mask:
    """Drop each whole-number feature that the earlier ones give for all but a few patients.

    Each such patient adds about 1 to what a regression on the earlier features leaves over.
    """
    kept = np.ones(len(whole), dtype=bool)
    left_over = scatter[np.ix_(whole, whole)]
    # A feature that the earlier ones do not help to give has been counted already.
    needed = np.minimum(floor, left_over.diagonal() / 2)
    for at, feature in enumerate(np.flatnonzero(whole)):
        if left_over[at, at] < needed[at]:
            kept[feature] = False
        else:
            column = left_over[at + 1 :, at]
            left_over[at + 1 :, at + 1 :] -= np.outer(column, column / left_over[at, at])
    return kept


def _sketch_spectrum(modality: str, patients: int, scaling: Arrays) -> Steps[Spectrum]:
    """The Nystroem approximation, which needs one pass."""
    width = len(scaling["kept"])
    count = int(np.clip(min(patients // _PATIENTS_PER_PROBE, width // 2), 1, _MOST_PROBES))
    probes = np.linalg.qr(np.random.default_rng(0).normal(size=(width, count))).Q
    question = GramSketch(
        modality=modality, patients=patients, scaling=Parcel({**scaling, "probes": probes})
    )
    sketch = (yield from ask(question))["products"] / patients
    values, vectors = np.linalg.eigh(probes.T @ sketch)
    factor = sketch @ vectors / np.sqrt(values.clip(1e-6))
    directions, singular_values, _ = np.linalg.svd(factor, full_matrices=False)
    variances = singular_values**2
    remainder = max(width - variances.sum(), 0) / max(min(width, patients) - count, 1)
    return Spectrum(directions, variances + remainder, remainder)
