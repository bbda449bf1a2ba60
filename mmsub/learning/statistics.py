"""Feature statistics from totals: counts, then means and variances, then the Gram matrix.

The Gram matrix preconditions the solver and fills missing values, so it ends up in the model. Where
two columns differ in one patient, the difference of their exact rows is that patient's record. So
every feature is clipped and jittered in it. A rare category gives such a difference too, since the
others add up to one for everybody else: one of those is dropped before any gradient is asked.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Mask, Shapes
from mmsub._util.errors import MmsubError
from mmsub.data.cohort import patient_hashes
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.fixed_point import LIMBS, join_limbs, split_into_limbs
from mmsub.federation.question import Attached, Kinds, PatientSum, Question, Scope, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Spec, Terms, flags, indices
from mmsub.learning.scaling import MOST_DIRECTIONS, scaling_specs, standardise, unit_scaling
from mmsub.learning.training import Training
from mmsub.study import Study

# With fewer, a patient's features can be tested against the Gram matrix for membership.
PATIENTS_PER_FEATURE = 3
# In units of one patient's usual part: the most that a patient may add, and the jitter's total.
_JITTER = 3
_PATIENTS_PER_PROBE = 10
_MOST_PROBES = 64
# Correlations from unlike subsets of patients are noisy.
_FILL_RIDGE = 0.1


class ModalityQuestion(Question):
    """A question about the patients who have one modality."""

    modality: str
    patients: int | None

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), self.patients)]


class FeatureCounts(ModalityQuestion):
    width: int

    def check(self, terms: Terms) -> None:
        terms.require(self.width == terms.width(self.modality), "this number of features")

    def shapes(self, study: Study) -> Shapes:
        return dict.fromkeys(("observed", "zeros", "ones", "whole"), (self.width,))

    def answer(self, site: Site) -> Arrays:
        features = site.inputs(self.modality).features
        tests = {"observed": ~np.isnan(features), "zeros": features == 0, "ones": features == 1}
        tests["whole"] = features == np.rint(features)
        return {name: passed.sum(axis=0) for name, passed in tests.items()}


class FeatureMoments(ModalityQuestion):
    """Sums and sums of squares. `paired` features also get their counts in pairs."""

    features: Attached

    def check(self, terms: Terms) -> None:
        width, sent = terms.width(self.modality), self.features
        terms.bundle(sent, {name: indices(sent[name], below=width) for name in ("kept", "paired")})

    def shapes(self, study: Study) -> Shapes:
        kept, paired = len(self.features["kept"]), len(self.features["paired"])
        return {"sums": (LIMBS, kept), "squares": (LIMBS, kept), "pairs": (paired, paired)}

    def answer(self, site: Site) -> Arrays:
        features = site.inputs(self.modality).features
        kept = features[:, self.features["kept"]].astype(np.float64, copy=False)
        observed = np.isfinite(features[:, self.features["paired"]]).astype(np.float64)
        return {
            "sums": split_into_limbs(np.nansum(kept, axis=0)),
            "squares": split_into_limbs(np.nansum(kept**2, axis=0)),
            "pairs": observed.T @ observed,
        }


class FeatureSides(ModalityQuestion):
    """How many patients lie on each side of the mean."""

    features: Attached

    def check(self, terms: Terms) -> None:
        kept = indices(self.features["kept"], below=terms.width(self.modality))
        terms.bundle(self.features, {"kept": kept, "mean": Spec(kept.shape)})

    def shapes(self, study: Study) -> Shapes:
        return dict.fromkeys(("below", "above"), self.features["mean"].shape)

    def answer(self, site: Site) -> Arrays:
        features = site.inputs(self.modality).features[:, self.features["kept"]]
        mean = self.features["mean"]
        return {"below": (features < mean).sum(axis=0), "above": (features > mean).sum(axis=0)}


def fit_scaling(
    modality: str, training: Training, *, paired: bool = True
) -> Steps[tuple[Arrays, Floats]]:
    """The arrays that `standardise` takes, with which features are `whole` numbers.

    Second comes how many patients have each pair of features. It is empty where the patients are
    too few for a Gram matrix, or without `paired`.
    """
    floor, patients = training.study.privacy.min_patients, training.inventory.patients(modality)
    width = training.inventory.layouts[modality].width
    counts = yield from ask(FeatureCounts(modality=modality, patients=None, width=width))
    # Where all but a few patients have the same value, the feature's totals describe those few.
    unusual = counts["observed"] - np.maximum(counts["zeros"], counts["ones"])
    kept = np.flatnonzero(unusual >= floor)
    observed = counts["observed"][kept]
    paired = paired and patients >= PATIENTS_PER_FEATURE * len(kept)
    gappy = (observed < patients) & paired

    features = ArrayBundle({"kept": kept, "paired": kept[gappy]})
    fewest = int(observed.min(initial=patients))
    total = yield from ask(FeatureMoments(modality=modality, patients=fewest, features=features))
    mean = join_limbs(total["sums"]) / observed
    variance = join_limbs(total["squares"]) / observed - mean**2
    # The usual value may be any number, and a few far outliers stand out in the same way.
    means = ArrayBundle({"kept": kept, "mean": mean})
    sides = yield from ask(FeatureSides(modality=modality, patients=None, features=means))
    varies = np.minimum(sides["below"], sides["above"]) >= floor
    varies &= variance > 1e-12 * mean**2 + 1e-18
    if not varies.any():
        raise MmsubError(
            f"No feature of {modality} varies among {floor} patients or more. Add patients, or "
            "remove the modality from the study."
        )
    scaling = {"kept": kept[varies], "mean": mean[varies], "scale": np.sqrt(variance[varies])}
    scaling["whole"] = (counts["whole"][kept] == observed)[varies]
    if not paired:
        return scaling, np.empty((0, 0))
    pairs = np.minimum.outer(observed, observed)
    pairs[np.ix_(gappy, gappy)] = total["pairs"]
    return scaling, pairs[np.ix_(varies, varies)]


class _GramQuestion(ModalityQuestion):
    """Each z-score is clipped to its `limit`, and jittered so that its sum is off by as much."""

    scaling: Attached

    def check_scaling(self, terms: Terms, **others: Spec) -> None:
        specs = scaling_specs(self.scaling, terms.width(self.modality))
        blur = dict.fromkeys(("limit", "jitter"), Spec(specs["kept"].shape))
        terms.bundle(self.scaling, specs | blur | others)

    def scores(self, site: Site) -> Floats:
        """The jitter is drawn from the ID, so that it does not depend on the site.

        It need not be secret: it enters the total multiplied by the other patients' features.
        """
        inputs, jitter = site.inputs(self.modality), self.scaling["jitter"]
        scores = standardise(self.scaling, inputs.features)
        scores.clip(-self.scaling["limit"], self.scaling["limit"], out=scores)
        seeds = patient_hashes(inputs.patients, seed=site.study.seed, purpose=self.modality)
        for row, seed in zip(scores, seeds, strict=True):
            row += jitter * np.random.default_rng(seed).standard_normal(len(jitter))
        return np.nan_to_num(scores)


class Gram(_GramQuestion):
    """The upper triangle, without the entries that too few patients make up."""

    def check(self, terms: Terms) -> None:
        kept = len(self.scaling["kept"])
        self.check_scaling(terms, released=flags(kept, kept))

    def shapes(self, study: Study) -> Shapes:
        return {"products": (int(self.scaling["released"].sum()),)}

    def answer(self, site: Site) -> Arrays:
        scores = self.scores(site)
        return {"products": (scores.T @ scores)[self.scaling["released"]]}


class GramSketch(_GramQuestion):
    """The Gram matrix times a few probes: its main directions, and too few to span a patient."""

    def check(self, terms: Terms) -> None:
        probes = min(self.scaling["probes"].shape[-1], _MOST_PROBES)
        self.check_scaling(terms, probes=Spec((len(self.scaling["kept"]), probes)))

    def shapes(self, study: Study) -> Shapes:
        return {"products": self.scaling["probes"].shape}

    def answer(self, site: Site) -> Arrays:
        scores = self.scores(site)
        return {"products": scores.T @ (scores @ self.scaling["probes"])}


@dataclass(frozen=True)
class Spectrum:
    """The main directions of the z-scores, their variances, and the variance of any other."""

    directions: Floats
    variances: Floats
    remainder: float

    def strongest(self, patients: int) -> Floats:
        """The directions that new patients will share: far above those that sampling makes up."""
        ratio = len(self.directions) / patients
        # Independent features reach (1 + √ratio)², which is the Marchenko-Pastur bound.
        strong = self.variances - self.remainder > 1.3 * (1 + math.sqrt(ratio)) ** 2 + 2 * ratio
        count = min(strong.sum(), patients // _PATIENTS_PER_PROBE, MOST_DIRECTIONS)
        return np.ascontiguousarray(self.directions[:, np.argsort(-self.variances)[:count]])


def fit_statistics(modality: str, training: Training) -> Steps[tuple[ArrayBundle, Spectrum]]:
    """What `prepare` takes, and the spectrum that preconditions the solver."""
    scaling, pairs = yield from fit_scaling(modality, training)
    floor, patients = training.study.privacy.min_patients, training.inventory.patients(modality)
    if not pairs.size:
        return (yield from sketch_statistics(modality, patients, scaling))

    whole = scaling.pop("whole")
    blur = _blur(whole, scaling["scale"], patients)
    released = np.triu(pairs >= floor)
    question = Gram(
        modality=modality,
        patients=int(pairs[released].min()),
        scaling=ArrayBundle({**scaling, **blur, "released": released}),
    )
    gram = np.zeros_like(pairs)
    gram[released] = (yield from ask(question))["products"]
    gram += np.triu(gram, k=1).T - np.diag(blur["jitter"] ** 2 * pairs.diagonal())

    parts = blur["limit"] / _JITTER
    kept = _distinct(gram / np.outer(parts, parts), whole, floor=floor)
    variances, directions = np.linalg.eigh((gram / pairs.clip(1))[np.ix_(kept, kept)])
    variances = variances.clip(0)
    scaling = {name: values[kept] for name, values in scaling.items()}
    scaling["precision"] = directions / (variances + _FILL_RIDGE) @ directions.T
    return ArrayBundle(scaling), Spectrum(directions, variances, 0)


def _blur(whole: Mask, scale: Floats, patients: int) -> Arrays:
    """A patient's usual part is a standard deviation, or a whole number's step if that is more."""
    limit = _JITTER * np.maximum(whole / scale, 1)
    return {"limit": limit, "jitter": limit / math.sqrt(patients)}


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


def sketch_statistics(
    modality: str, patients: int, scaling: Arrays
) -> Steps[tuple[ArrayBundle, Spectrum]]:
    """As `fit_statistics`, after `fit_scaling`, by the Nystroem approximation in one pass."""
    blur = _blur(scaling.pop("whole"), scaling["scale"], patients)
    width = len(scaling["kept"])
    count = int(np.clip(min(patients // _PATIENTS_PER_PROBE, width // 2), 1, _MOST_PROBES))
    probes = np.linalg.qr(np.random.default_rng(0).normal(size=(width, count))).Q
    sent = ArrayBundle({**scaling, **blur, "probes": probes})
    question = GramSketch(modality=modality, patients=patients, scaling=sent)
    sketch = (yield from ask(question))["products"] / patients
    values, vectors = np.linalg.eigh(probes.T @ sketch)
    factor = sketch @ vectors / np.sqrt(values.clip(1e-6))
    directions, singular_values, _ = np.linalg.svd(factor, full_matrices=False)
    variances = singular_values**2
    remainder = max(width - variances.sum(), 0) / max(min(width, patients) - count, 1)
    return ArrayBundle(scaling), Spectrum(directions, variances + remainder, remainder)


class PrivateMean(ModalityQuestion, PatientSum):
    """The first `width` features, from -1 to 1 over their public ranges. A missing value is 0."""

    batched = True

    width: int
    # Whether the modality has no public ranges, so that each row is cut to unit length.
    embedding: bool

    def check(self, terms: Terms) -> None:
        ranges = terms.study.modalities[self.modality].feature_ranges()
        terms.require(0 < self.width <= terms.width(self.modality), "this number of features")
        terms.require(self.embedding == (ranges is None), "this scaling")

    def shapes(self, study: Study) -> Shapes:
        return {"sums": (self.width,)}

    def sensitivity(self) -> float:
        return 1 if self.embedding else math.sqrt(self.width)

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        scaling = unit_scaling(site.study.modalities[self.modality].feature_ranges(), self.width)
        features = site.inputs(self.modality).features[chosen[site.cohort.rows[self.modality]]]
        yield np.nan_to_num(standardise(scaling, features))


def private_mean(modality: str, training: Training, width: int) -> Steps[Floats]:
    """The noisy mean of the first `width` features, from the model's release `mean`."""
    public = unit_scaling(training.study.modalities[modality].feature_ranges(), width)
    patients = training.expected_training_patients(modality)
    question = PrivateMean(
        modality=modality,
        patients=patients,
        width=width,
        embedding=public.meta["embedding"],
        noise=training.noise[f"modalities.{modality}.mean"],
    )
    total = yield from ask(question)
    return public["mean"] + public["scale"] * (total["sums"] / patients).clip(-1, 1)


STATISTICS_QUESTIONS: Kinds = (FeatureCounts, FeatureMoments, FeatureSides, Gram, GramSketch)
