"""Whether an input means what the training data meant: not too flat, and correlated as it was.

Each patient gets three scores, which fall where an input means something else:

- *spread*: how much it varies, about the study's mean and from one feature to the next;
- *profile*: how far it follows the study's mean from one feature to the next;
- *structure*: the share of its z-scores that lies along the training data's main directions.

A score that cannot tell, as with few features, is NaN. A reference holds the `directions`, and
`floors`: for each score, one for a patient and one for most of a file. A private reference has only
its noisy mean and scale, so it has fixed floors and no directions, and costs no privacy.
Copy number has a fourth score, the *sign*: whether its gains and losses go the usual way.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Shapes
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
from mmsub.study.plugins import Modality

_SCORES = _SPREAD, _PROFILE, _STRUCTURE = range(3)
_EDGES = np.geomspace(1 / 256, 4, 61)
_FEWEST_FEATURES, _LEAST_OBSERVED = 16, 0.8
# How many make a file. It takes more to show that flat inputs are not just quiet tumours.
_FEWEST_PATIENTS, _FEWEST_QUIET = 3, 8
# Each pair is for a patient, then for a file. A sound input may miss a few directions.
_FEWEST_DIRECTIONS = np.array([10, 6])
# A floor lies this far from what chance gives to what is usual. The rest is room for other centres.
_FLOORS = np.array([0.2, 0.3])
_MARGIN = 0.6
_NO_FLOOR = -1e6
# Low, and lower with more noise, because a noisy scale may be several times too large.
_FIXED_SPREAD = 0.1
# The mean must make up this much of an input, and stand this many standard errors above chance.
_LEAST_PROFILE, _LEAST_EVIDENCE = 0.25, 4
_SIGN_FLOORS = (-0.3, -0.1)
_INVERTED = "the changes run against those that the model was trained on"
_INVERTED_CAUSE = "The likely cause is that gains and losses, or tumour and normal, are swapped."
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
        if _effective_count(profile**2) >= _FEWEST_FEATURES and _shows(reference, profile / scale):
            least = max(_LEAST_PROFILE, _LEAST_EVIDENCE / np.sqrt(len(mean)))
            slopes = values @ profile / (profile @ profile)
            found[rows, _PROFILE] = np.where(profile.std() >= least * across, slopes, np.nan)
    if "directions" in reference and reference["directions"].size:
        along = ((standard @ reference["directions"]) ** 2).sum(axis=1)
        found[rows, _STRUCTURE] = along / (squares * len(mean)).clip(1e-30)
    return found


def _shows(reference: ArrayBundle, pattern: Floats) -> bool:
    """Whether a pattern of the mean, in units of the scale, is more than noise.

    A private mean is already shrunk toward no pattern, so noise alone leaves little in it.
    """
    least = max(_LEAST_PROFILE, reference.meta.get("mean_error", 0) / 2)
    return bool(np.mean(pattern**2) >= least**2)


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
    """Floors that lie well under nearly all training patients. No private budget pays for them."""
    width, patients = len(reference["kept"]), training.inventory.patients(modality)
    if training.noise or width < _FEWEST_FEATURES:
        return reference
    question = ScreeningScores(modality=modality, patients=patients, reference=reference)
    histograms = (yield from ask(question))["histograms"]
    count = reference["directions"].shape[1] if "directions" in reference else 0
    floors = np.full((2, len(_SCORES)), _NO_FLOOR)
    for score, chance in zip(_SCORES, (0, 0, count / width), strict=True):
        below = histograms[score].cumsum()
        bins = np.searchsorted(below, np.array([0.01, 0.05, 0.5]) * below[-1])
        rare, low, usual = np.append(0, _EDGES)[bins]
        if 2 * below[-1] > patients and usual > 2 * chance and low > 0:
            floors[:, score] = np.minimum(
                chance + _FLOORS * (usual - chance), [_MARGIN * rare, low]
            )
    # The main directions are partly the training sites' own, so a new site may keep little of them.
    floors[:, _STRUCTURE] = floors[:, _STRUCTURE].clip(max=2 * count / width)
    floors[count < _FEWEST_DIRECTIONS, _STRUCTURE] = _NO_FLOOR
    floors[floors == 0] = _NO_FLOOR
    return ArrayBundle({**reference.arrays, "floors": floors}, reference.meta)


def _floors(reference: ArrayBundle, modality: Modality) -> Floats:
    """For a patient and for a file, by the three scores and then the sign."""
    floors = np.full((2, len(_SCORES)), _NO_FLOOR)
    if "floors" in reference:
        floors[:] = reference["floors"]
    else:
        error = reference.meta.get("mean_error", 0)
        floors[:, _SPREAD] = _FIXED_SPREAD / max(2 * error, 1) ** 2
        if not modality.may_be_flat:
            floors[:, _PROFILE] = _FLOORS / [1 + error, 1]
    if modality.may_be_flat:
        floors[0, [_SPREAD, _PROFILE]] = _NO_FLOOR
    return np.column_stack([floors, _SIGN_FLOORS])


def _signs(reference: ArrayBundle, features: Floats, modality: Modality) -> Floats:
    """The cosine with the mean, over the features for which zero is no change."""
    ranges, kept = modality.feature_ranges(), reference["kept"]
    if modality.may_be_flat and ranges is not None:
        signed = (ranges[:, 0] == -ranges[:, 1])[kept]
        usual = (reference["mean"] / reference["scale"])[signed]
        if len(usual) >= _FEWEST_FEATURES and _shows(reference, usual):
            own = np.nan_to_num(features[:, kept[signed]]) / reference["scale"][signed]
            return own @ usual / np.linalg.norm(usual) / np.linalg.norm(own, axis=1).clip(1)
    return np.full(len(features), np.nan)


def screen(
    study: Study, references: Mapping[str, ArrayBundle], cohort: Cohort, *, refuse: bool = True
) -> Cohort:
    """The cohort without the inputs that do not fit, each with its reason.

    With `refuse`, a modality in which most patients do not fit is an error.
    """
    problems, inputs = Problems(), dict(cohort.inputs)
    reasons = {patient: dict(own) for patient, own in cohort.reasons.items()}
    for name, reference in references.items():
        # Release 0.1.0 did not record how noisy a private mean is.
        is_known = "floors" in reference or "mean_error" in reference.meta
        if not len(inputs.get(name, ())) or not (is_known or study.privacy.epsilon is None):
            continue
        modality, own = study.modalities[name], inputs[name]
        found = scores(reference, own.features), _signs(reference, own.features, modality)
        left_out, doubtful = np.column_stack(found) < _floors(reference, modality)[:, None]
        why = np.select([doubtful[:, -1], doubtful[:, _SPREAD]], [_INVERTED, _FLAT], _UNLIKE)
        if modality.may_be_flat and len(own) < _FEWEST_QUIET:
            doubtful[:, [_SPREAD, _PROFILE]] = False
        counted = (doubtful if len(own) >= _FEWEST_PATIENTS else left_out).any(axis=1)
        if refuse and 2 * counted.sum() > len(own):
            ((reason, _),) = Counter(why[counted].tolist()).most_common(1)
            cause = _INVERTED_CAUSE if reason == _INVERTED else modality.misfit_cause
            problems.add(
                f"{name}: in {counted.sum():,} of {len(own):,} patients, {reason}. {cause} Prepare "
                f"them as the study's sites did, or remove {name} from the data file."
            )
        for row in np.flatnonzero(left_out.any(axis=1)).tolist():
            reasons.setdefault(own.patients[row], {})[name] = str(why[row])
        inputs[name] = own.take(np.flatnonzero(~left_out.any(axis=1)))
    problems.raise_if_any()
    return replace(cohort, inputs=inputs, reasons=reasons)
