"""Whether a site's files look as if they had other units or codes than the study's.

Real hospitals differ a lot: on TCGA-BRCA, some means lie 2.6 deviations from the others', and one
hospital's shares of two races look exchanged. So a unit must be off by more than that, and codes
count as swapped only if they also run against the site's own labels or other fields.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from mmsub.cohort import Cohort
from mmsub.inputs import Inputs
from mmsub.linear.scaling import prepare, standardise
from mmsub.parcel import Parcel
from mmsub.readers.spelling import some
from mmsub.types import Floats, Integers

if TYPE_CHECKING:
    from mmsub.model_folder import FusedModel

_FEWEST_PATIENTS, _FEWEST_VALUES = 10, 4
_FAR, _WIDE = 6, 10
# Under differential privacy no deviation is released, and the unit is half of the public range.
_FAR_IN_RANGES, _NARROW_IN_RANGES = 0.6, 0.02
_SIGNIFICANT = 3


def mismatches(model: "FusedModel", cohort: Cohort, patients: dict[str, int]) -> list[str]:
    """Warnings for the site of `cohort`. `patients` is the study-wide count of each modality."""
    found = []
    for name, reference in model.references.items():
        inputs, modality = cohort.inputs.get(name), model.study.modalities[name]
        if inputs is None or len(inputs) < _FEWEST_PATIENTS:
            continue
        private = model.study.privacy.epsilon is not None
        if odd := _other_units(reference, inputs, None if private else patients[name]):
            found.append(
                f"{name}: {some(odd, 3)} ({len(odd)} in all) lie on another scale here than at "
                "the other sites. Check the units and any logarithm in your files."
            )
        if modality.model.kind == "linear" and hasattr(modality, "field_columns"):
            labels = cohort.labels[cohort.rows[name]]
            for columns in modality.field_columns().values():
                found += [
                    f"{name}: {one!r} and {other!r} look swapped at this site. Check their codes "
                    "in your table, and values in your data file."
                    for one, other in _swapped(model.modalities[name], inputs, labels, columns)
                ]
    return found


def _other_units(reference: Parcel, inputs: Inputs, patients: int | None) -> list[str]:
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
    fitted: Parcel, inputs: Inputs, labels: Integers, field: slice
) -> Iterator[tuple[str, str]]:
    kept, features = fitted["kept"], inputs.features
    for one, other in combinations(np.flatnonzero((kept >= field.start) & (kept < field.stop)), 2):
        contrast = features[:, kept[one]] - features[:, kept[other]]
        rows = np.flatnonzero(abs(contrast) > 0)
        usual = fitted["mean"][one] - fitted["mean"][other]
        # Swapping them back must not take the site's shares further from the study's.
        if len(rows) < _FEWEST_PATIENTS or contrast[rows].mean() * usual > 0.05:
            continue
        hidden = features[rows].copy()
        hidden[:, field] = np.nan
        guessed = prepare(fitted, hidden)[:, [one, other]] @ (1, -1)
        favoured = (fitted["weights"][one] - fitted["weights"][other])[labels[rows]]
        if min(_agreement(contrast[rows], sign) for sign in (guessed, favoured)) < -_SIGNIFICANT:
            yield inputs.feature_names[kept[one]], inputs.feature_names[kept[other]]


def _agreement(one: Floats, other: Floats) -> float:
    """The correlation, in its standard errors where there is none."""
    one, other = one - one.mean(), other - other.mean()
    return float(one @ other * np.sqrt(len(one) / max((one @ one) * (other @ other), 1e-12)))
