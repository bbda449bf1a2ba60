"""Who is in a validation and what their data looks like. None of it leaves the site."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub.assessment.subgroups import BY_HOSPITAL, BY_MODALITIES
from mmsub.data.characteristics import NOT_RECORDED
from mmsub.data.cohort import NO_LABEL, Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.inputs import Inputs
from mmsub.learning.scaling import standardise
from mmsub.trained.model_folder import FusedModel

# In training deviations. Cohen's medium difference.
SHIFTED = 0.5
_LARGEST_SHOWN = 5


def exclusions(model: FusedModel, everyone: Cohort, unlabelled: Mapping[str, str]) -> list[str]:
    """Why each patient is left out, or "". `unlabelled` has the reasons from the labels' table."""
    usable = everyone.present(tuple(model.modalities)).sum(axis=1) > 0
    return [
        unlabelled.get(patient, "no label")
        if label == NO_LABEL
        else ""
        if has
        else "no usable modality"
        for patient, label, has in zip(everyone.patients, everyone.labels, usable, strict=True)
    ]


def absences(model: FusedModel, cohort: Cohort) -> dict[str, dict[str, int]]:
    """For each modality, its missing patients by reason."""
    found = {}
    for name, has in zip(model.modalities, cohort.present(tuple(model.modalities)).T, strict=True):
        lacking = (cohort.reasons.get(patient, {}) for patient in compress(cohort.patients, ~has))
        found[name] = dict(
            Counter(own.get(name, "not in the files") for own in lacking).most_common()
        )
    return found


def characteristics(
    model: FusedModel, cohort: Cohort, ways: Mapping[str, Mapping[str, Integers]]
) -> Iterator[dict[str, Any]]:
    """A row for each subgroup and each clinical field: its `counts`, or its `quartiles`."""
    for name, groups in ways.items():
        if name not in (BY_HOSPITAL, BY_MODALITIES):
            counts = {group: len(rows) for group, rows in groups.items()}
            yield {"name": name, "missing": counts.pop(NOT_RECORDED, 0), "counts": counts}
    for modality, inputs in cohort.inputs.items():
        section: Any = model.study.modalities[modality]
        for name, field in section.fields.items() if hasattr(section, "field_columns") else ():
            values = [record[name] for record in inputs.details if name in record]
            row: dict[str, Any] = {"name": name, "missing": len(cohort) - len(values)}
            if field.categories:
                counts = Counter(values)
                row["counts"] = {own: counts[own] for own in field.categories if counts[own]}
            elif values:
                row["quartiles"] = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
            yield row


def feature_shifts(reference: ArrayBundle, inputs: Inputs) -> list[dict[str, Any]]:
    """Each feature's mean here and in training, from the largest `shift` in the model's scale."""
    scores = standardise(reference, inputs.features)
    known = ~np.isnan(scores)
    observed = known.sum(axis=0)
    shifts: Floats = np.where(known, scores, 0).sum(axis=0) / observed.clip(1)
    mean, scale = (np.broadcast_to(reference[key], shifts.shape) for key in ("mean", "scale"))
    return [
        {
            "feature": inputs.feature_names[reference["kept"][at]],
            "patients": int(observed[at]),
            "training_mean": float(mean[at]),
            "mean": float(mean[at] + scale[at] * shifts[at]),
            "shift": float(shifts[at]),
        }
        for at in np.argsort(-abs(shifts), kind="stable")
        if observed[at]
    ]


def shift_summary(features: list[dict[str, Any]]) -> dict[str, Any]:
    shifts = np.array([row["shift"] for row in features])
    return {
        "features": len(shifts),
        "mean_shift": float(np.sqrt((shifts**2).sum() / max(len(shifts), 1))),
        "shifted": int((abs(shifts) > SHIFTED).sum()),
        "largest": features[:_LARGEST_SHOWN],
    }
