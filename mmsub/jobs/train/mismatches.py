"""Whether a site's files look as if they had other units or codes than the study's.

Real hospitals differ a lot: on TCGA-BRCA, some means lie 2.6 deviations from the others', and one
hospital's shares of two races look exchanged. So a unit must be off by more than that, and codes
count as swapped only if they also run against the site's own labels or other fields.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.inputs import Inputs
from mmsub.learning.base import model_of
from mmsub.learning.scaling import prepare, standardise, unit_scaling
from mmsub.readers.spelling import some
from mmsub.trained.model_folder import FusedModel

_FEWEST_PATIENTS, _FEWEST_VALUES = 10, 4
_FAR, _WIDE = 6, 10
# Under differential privacy the deviations are noisy, so the unit is half of the public range.
_FAR_IN_RANGES, _NARROW_IN_RANGES = 0.6, 0.02
_SIGNIFICANT = 3


def mismatches(model: FusedModel, cohort: Cohort, patients: dict[str, int]) -> list[str]:
    """Warnings for the site of `cohort`. `patients` is the study-wide count of each modality."""
    found = []
    for name, reference in model.references.items():
        inputs, modality = cohort.inputs.get(name), model.study.modalities[name]
        if inputs is None or len(inputs) < _FEWEST_PATIENTS:
            continue
        private = model.study.privacy.epsilon is not None
        if private:
            public = unit_scaling(modality.feature_ranges(), inputs.features.shape[1])
            halves = public["scale"][reference["kept"]]
            reference = ArrayBundle({**reference.arrays, "scale": halves}, reference.meta)
        if odd := _other_units(reference, inputs, None if private else patients[name]):
            found.append(
                f"{name}: {some(odd, 3)} ({len(odd)} in all) lie on another scale here than at "
                "the other sites. Check the units and any logarithm in your files."
            )
        if model_of(model.study, name).is_linear and hasattr(modality, "field_columns"):
            labels = cohort.labels[cohort.rows[name]]
            for columns in modality.field_columns().values():
                found += [
                    f"{name}: {one!r} and {other!r} look swapped at this site. Check their codes "
                    "in your table, and values in your data file."
                    for one, other in _swapped(model.modalities[name], inputs, labels, columns)
                ]
    return found


def _other_units(reference: ArrayBundle, inputs: Inputs, patients: int | None) -> list[str]:
    scores = np.sort(standardise(reference, inputs.features), axis=0)
    observed = np.isfinite(scores).sum(axis=0)
    varied = (np.diff(scores, axis=0) > 0).sum(axis=0) + 1 >= _FEWEST_VALUES
    columns = np.flatnonzero(varied & (observed >= _FEWEST_PATIENTS))
    mean, spread = np.nanmean(scores[:, columns], axis=0), np.nanstd(scores[:, columns], axis=0)
    if patients is None:
        odd = (abs(mean) > _FAR_IN_RANGES) & (spread < _NARROW_IN_RANGES)
    elif patients - len(inputs) < _FEWEST_PATIENTS:
        return []
    else:
        # The study-wide z-scores have mean 0 and variance 1, this site's own included.
        share = observed[columns] / patients
        theirs = -share * mean / (1 - share)
        variance = (1 - share * (mean**2 + spread**2)) / (1 - share) - theirs**2
        deviation = np.sqrt(variance.clip(1e-12))
        offset, ratio = abs(mean - theirs) / deviation, spread / deviation
        centred = (abs(reference["mean"]) < 0.2 * reference["scale"])[columns]
        odd = (offset > _FAR) | (ratio > _WIDE) | (ratio < 1 / _WIDE) & ((offset > 1) | centred)
    return [inputs.feature_names[column] for column in reference["kept"][columns[odd]]]


def _swapped(
    fitted: ArrayBundle, inputs: Inputs, labels: Integers, field: slice
) -> Iterator[tuple[str, str]]:
    names, known = inputs.feature_names[field], ~np.isnan(inputs.features[:, field.start])
    if len(names) < 2 or known.sum() < _FEWEST_PATIENTS:
        return
    # For each feature of the model, the category that it indicates, if it is of this field.
    indicates = fitted["kept"][:, None] == np.arange(field.start, field.stop)
    others = inputs.features[known]
    categories = others[:, field].copy()
    others[:, field] = np.nan

    def shares(scores: Floats) -> Floats:
        """A category without a feature gets what the others leave."""
        found = (fitted["mean"] + fitted["scale"] * scores) @ indicates
        return np.where(indicates.any(axis=0), found, 1 - found.sum(axis=-1, keepdims=True))

    usual, guessed = shares(np.zeros(len(indicates))), shares(prepare(fitted, others))
    favoured = (fitted["weights"][:-1].T / fitted["scale"] @ indicates)[labels[known]]
    for one, other in combinations(np.flatnonzero(categories.any(axis=0)).tolist(), 2):
        contrast = categories[:, one] - categories[:, other]
        rows = contrast != 0
        # Swapping them back must not take the site's shares further from the study's.
        if contrast[rows].mean() * (usual[one] - usual[other]) > 0.05:
            continue
        signs = (found[rows, one] - found[rows, other] for found in (guessed, favoured))
        if min(_agreement(contrast[rows], sign) for sign in signs) < -_SIGNIFICANT:
            yield names[one], names[other]


def _agreement(one: Floats, other: Floats) -> float:
    """The correlation, in its standard errors where there is none."""
    one, other = one - one.mean(), other - other.mean()
    return float(one @ other * np.sqrt(len(one) / max((one @ one) * (other @ other), 1e-12)))
