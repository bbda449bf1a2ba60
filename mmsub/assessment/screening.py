"""Whether an input means what the training data meant: not too flat, and correlated as it was.

Each patient gets three scores, which fall where an input means something else:

- *spread*: how much it varies, about the study's mean and from one feature to the next;
- *profile*: how far it follows the study's mean from one feature to the next;
- *structure*: the share of its z-scores that lies along the training data's main directions.

A score that cannot tell, as with few features, is NaN. A reference holds the `directions`, and
`floors`: for each score, one for a patient and one for most of a file. A private reference has only
its noisy mean and scale, so it has fixed floors and no directions, and costs no privacy.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Mask, Shapes
from mmsub._util.errors import Problems
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.learning.scaling import scaling_specs, standardise
from mmsub.learning.statistics import ModalityQuestion
from mmsub.learning.training import Training
from mmsub.study import Study

_SCORES = _SPREAD, _PROFILE, _STRUCTURE = range(3)
_EDGES = np.geomspace(1 / 256, 4, 61)
_FEWEST_FEATURES, _LEAST_OBSERVED = 16, 0.8
# With fewer directions, one sound patient may lie across them all. Many patients do not.
_FEWEST_DIRECTIONS, _FEWEST_PATIENTS = 8, 8
# A file's floor lies this far from what chance gives to what is usual. Other centres have the rest.
_FLOOR = 0.3
_MARGIN = 0.6
_NO_FLOOR = -1e6
# A noisy scale may be several times too large, and means little where the mean is this unsure.
_PRIVATE_SPREAD, _MOST_ERROR = 0.1, 0.5
# The mean must make up this much of an input, and stand this many standard errors above chance.
_LEAST_PROFILE, _LEAST_EVIDENCE = 0.3, 5
_FLAT = "the features vary far less than those that the model was trained on"
_UNLIKE = "the features do not fit those that the model was trained on"


def scores(reference: ArrayBundle, features: Floats) -> Floats:
    """Patients by the three scores."""
    found = np.full((len(features), len(_SCORES)), np.nan)
    standard = standardise(reference, features)
    rows = np.isfinite(standard).mean(axis=1) >= _LEAST_OBSERVED
    if standard.shape[1] < _FEWEST_FEATURES or not rows.any():
        return found
    mean, scale, standard = reference["mean"], reference["scale"], np.nan_to_num(standard[rows])
    squares = np.mean(standard**2, axis=1)
    values, profile = mean + scale * standard, mean - mean.mean()
    across = values.std(axis=1)
    found[rows, _SPREAD] = np.sqrt(squares)
    # Features can be compared with each other only if a few large ones do not drown the rest.
    if _effective_count(profile**2 + scale**2) >= _FEWEST_FEATURES:
        usual = np.sqrt(np.mean(profile**2 + scale**2))
        found[rows, _SPREAD] = np.minimum(found[rows, _SPREAD], across / usual)
        noise = np.mean(scale**2) * reference.meta.get("mean_error", 0) ** 2
        if (signal := profile.var() - noise) > noise and (
            _effective_count(profile**2) >= _FEWEST_FEATURES
        ):
            least = max(_LEAST_PROFILE, _LEAST_EVIDENCE / np.sqrt(len(mean)))
            slopes = values @ profile / len(mean) / signal
            can_tell = signal / profile.std() >= least * across
            found[rows, _PROFILE] = np.where(can_tell, slopes, np.nan)
    if "directions" in reference and reference["directions"].size:
        along = ((standard @ reference["directions"]) ** 2).sum(axis=1)
        found[rows, _STRUCTURE] = along / (squares * len(mean)).clip(1e-30)
    return found


def _effective_count(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum().clip(1e-300))


class ScreeningScores(ModalityQuestion):
    """A histogram of each score."""

    reference: Attached

    def check(self, terms: Terms) -> None:
        terms.bundle(self.reference, scaling_specs(self.reference, terms.width(self.modality)))

    def shapes(self, study: Study) -> Shapes:
        return {"histograms": (len(_SCORES), len(_EDGES) + 1)}

    def answer(self, site: Site) -> Arrays:
        found = scores(self.reference, site.inputs(self.modality).features).T
        bins = (np.searchsorted(_EDGES, own[~np.isnan(own)]) for own in found)
        return {"histograms": np.array([np.bincount(b, minlength=len(_EDGES) + 1) for b in bins])}


def with_floors(reference: ArrayBundle, modality: str, training: Training) -> Steps[ArrayBundle]:
    """Without differential privacy, the floors lie well under nearly all training patients."""
    study, patients = training.study, training.inventory.patients(modality)
    floors = np.full((2, len(_SCORES)), _NO_FLOOR)
    may_be_flat = study.modalities[modality].may_be_flat
    if len(reference["kept"]) < _FEWEST_FEATURES:
        return reference
    if training.noise:
        if "mean_error" not in reference.meta:
            return reference
        if reference.meta["mean_error"] < _MOST_ERROR:
            floors[:, _SPREAD] = _PRIVATE_SPREAD
        if not may_be_flat:
            floors[:, _PROFILE] = _FLOOR
    else:
        question = ScreeningScores(modality=modality, patients=patients, reference=reference)
        histograms = (yield from ask(question))["histograms"]
        width, count = len(reference["kept"]), 0
        if "directions" in reference:
            count = reference["directions"].shape[1]
        for score, chance in zip(_SCORES, (0, 0, count / width), strict=True):
            below = histograms[score].cumsum()
            if 2 * below[-1] > patients:
                bins = np.searchsorted(below, np.array([0.01, 0.05, 0.5]) * below[-1])
                rare, low, usual = np.append(0, _EDGES)[bins]
                if usual > 2 * chance and low > 0:
                    floors[1, score] = min(chance + _FLOOR * (usual - chance), low)
                    floors[0, score] = min(floors[1, score], _MARGIN * rare) or _NO_FLOOR
        if count < _FEWEST_DIRECTIONS:
            floors[0, _STRUCTURE] = _NO_FLOOR
    if may_be_flat:
        floors[0, [_SPREAD, _PROFILE]] = _NO_FLOOR
    return ArrayBundle({**reference.arrays, "floors": floors}, reference.meta)


def screen(
    study: Study, references: Mapping[str, ArrayBundle], cohort: Cohort, *, refuse: bool = True
) -> Cohort:
    """The cohort without the inputs that do not fit, each with its reason.

    With `refuse`, a modality in which most patients do not fit is an error.
    """
    problems, inputs = Problems(), dict(cohort.inputs)
    reasons = {patient: dict(own) for patient, own in cohort.reasons.items()}
    for name, reference in references.items():
        if "floors" not in reference or not len(inputs.get(name, ())):
            continue
        found = scores(reference, inputs[name].features)
        left_out, doubtful = found < reference["floors"][:, None]
        flat = doubtful[:, _SPREAD]
        counted = (doubtful if len(found) >= _FEWEST_PATIENTS else left_out).any(axis=1)
        if refuse and 2 * counted.sum() > len(found):
            problems.add(_refusal(study, name, counted, is_flat=flat[counted].mean() > 0.5))
        for row in np.flatnonzero(left_out.any(axis=1)).tolist():
            reasons.setdefault(inputs[name].patients[row], {})[name] = (
                _FLAT if flat[row] else _UNLIKE
            )
        inputs[name] = inputs[name].take(np.flatnonzero(~left_out.any(axis=1)))
    problems.raise_if_any()
    return replace(cohort, inputs=inputs, reasons=reasons)


def _refusal(study: Study, modality: str, counted: Mask, *, is_flat: bool) -> str:
    return (
        f"{modality}: in {counted.sum():,} of {len(counted):,} patients, "
        f"{_FLAT if is_flat else _UNLIKE}. {study.modalities[modality].misfit_cause} Prepare "
        f"them as the study's sites did, or remove {modality} from the data file."
    )
