"""Feature statistics from totals: count first, then means, then one Gram matrix."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmsub.errors import MmsubError
from mmsub.federation.fixed_point import LIMBS, join_limbs, split_into_limbs
from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.steps import Steps, ask
from mmsub.linear.scaling import standardise
from mmsub.parcel import Parcel
from mmsub.training import Training
from mmsub.types import Arrays, Floats, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study

# With fewer, a patient's features can be tested against the Gram matrix for membership.
PATIENTS_PER_FEATURE = 3
_PATIENTS_PER_PROBE = 10
_MOST_PROBES = 64
# Correlations from unlike subsets of patients are noisy, and indicators are collinear.
_FILL_RIDGE = 0.1


class ModalityQuestion(Question):
    """A question about the patients who have one modality."""

    modality: str
    patients: int | None

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), self.patients)]


class FeatureCounts(ModalityQuestion):
    width: int

    def shapes(self, study: "Study") -> Shapes:
        return dict.fromkeys(("observed", "zeros", "ones"), (self.width,))

    def answer(self, site: "Site") -> Arrays:
        features = site.inputs(self.modality).features
        tests = {"observed": ~np.isnan(features), "zeros": features == 0, "ones": features == 1}
        return {name: passed.sum(axis=0) for name, passed in tests.items()}


class FeatureMoments(ModalityQuestion):
    """Sums and sums of squares. `paired` features also get their counts in pairs."""

    features: Attached

    def shapes(self, study: "Study") -> Shapes:
        kept, paired = len(self.features["kept"]), len(self.features["paired"])
        return {"sums": (LIMBS, kept), "squares": (LIMBS, kept), "pairs": (paired, paired)}

    def answer(self, site: "Site") -> Arrays:
        features = site.inputs(self.modality).features
        kept = features[:, self.features["kept"]].astype(np.float64, copy=False)
        observed = np.isfinite(features[:, self.features["paired"]]).astype(np.float64)
        return {
            "sums": split_into_limbs(np.nansum(kept, axis=0)),
            "squares": split_into_limbs(np.nansum(kept**2, axis=0)),
            "pairs": observed.T @ observed,
        }


class Gram(ModalityQuestion):
    """The upper triangle of the z-scores' Gram matrix, without the entries that are withheld."""

    scaling: Attached

    def shapes(self, study: "Study") -> Shapes:
        return {"products": (int(self.scaling["released"].sum()),)}

    def answer(self, site: "Site") -> Arrays:
        scores = np.nan_to_num(standardise(self.scaling, site.inputs(self.modality).features))
        return {"products": (scores.T @ scores)[self.scaling["released"]]}


class GramSketch(ModalityQuestion):
    """The Gram matrix times a few probes: its main directions, and too few to span a patient."""

    scaling: Attached

    def shapes(self, study: "Study") -> Shapes:
        return {"products": self.scaling["probes"].shape}

    def answer(self, site: "Site") -> Arrays:
        scores = np.nan_to_num(standardise(self.scaling, site.inputs(self.modality).features))
        return {"products": scores.T @ (scores @ self.scaling["probes"])}


@dataclass(frozen=True)
class Spectrum:
    """The main directions of the z-scores, their variances, and the variance of any other."""

    directions: Floats
    variances: Floats
    remainder: float


def fit_scaling(modality: str, training: Training) -> Steps[tuple[Arrays, Floats]]:
    """The arrays that `standardise` takes, and how many patients have each pair of features."""
    floor, patients = training.study.privacy.min_patients, training.inventory.patients(modality)
    width = training.inventory.layouts[modality].width
    counts = yield from ask(FeatureCounts(modality=modality, patients=None, width=width))
    # Where all but a few patients have the same value, the feature's totals describe those few.
    unusual = counts["observed"] - np.maximum(counts["zeros"], counts["ones"])
    kept = np.flatnonzero(unusual >= floor)
    observed = counts["observed"][kept]
    gappy = (observed < patients) & (patients >= PATIENTS_PER_FEATURE * len(kept))

    features = Parcel({"kept": kept, "paired": kept[gappy]})
    fewest = int(observed.min(initial=patients))
    total = yield from ask(FeatureMoments(modality=modality, patients=fewest, features=features))
    mean = join_limbs(total["sums"]) / observed
    variance = join_limbs(total["squares"]) / observed - mean**2
    varies = variance > 1e-12 * mean**2 + 1e-18
    if not varies.any():
        raise MmsubError(
            f"No feature of {modality} varies among {floor} patients or more. Add patients, or "
            "remove the modality from the study."
        )
    scaling = {"kept": kept[varies], "mean": mean[varies], "scale": np.sqrt(variance[varies])}
    if patients < PATIENTS_PER_FEATURE * len(kept):
        return scaling, np.empty((0, 0))
    pairs = np.minimum.outer(observed, observed)
    pairs[np.ix_(gappy, gappy)] = total["pairs"]
    return scaling, pairs[np.ix_(varies, varies)]


def fit_statistics(modality: str, training: Training) -> Steps[tuple[Parcel, Spectrum]]:
    """What `prepare` takes, and the spectrum that preconditions the solver."""
    scaling, pairs = yield from fit_scaling(modality, training)
    if not pairs.size:
        return Parcel(scaling), (yield from _sketch_spectrum(modality, training, scaling))
    released = np.triu(pairs >= training.study.privacy.min_patients, k=1)
    question = Gram(
        modality=modality,
        patients=int(pairs[released].min(initial=pairs.max())),
        scaling=Parcel({**scaling, "released": released}),
    )
    upper = np.zeros_like(pairs)
    upper[released] = (yield from ask(question))["products"] / pairs[released]
    variances, directions = np.linalg.eigh(upper + upper.T + np.eye(len(upper)))
    variances = variances.clip(0)
    precision = directions / (variances + _FILL_RIDGE) @ directions.T
    return Parcel({**scaling, "precision": precision}), Spectrum(directions, variances, 0)


def _sketch_spectrum(modality: str, training: Training, scaling: Arrays) -> Steps[Spectrum]:
    """The Nystroem approximation, which needs one pass."""
    patients, width = training.inventory.patients(modality), len(scaling["kept"])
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
