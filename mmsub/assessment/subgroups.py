"""Figures for groups of patients. They are worked out where the patients are, and stay there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.assessment.histograms import set_counts, sets_of
from mmsub.assessment.metrics import score
from mmsub.data.characteristics import NOT_RECORDED, Characteristics, Grouping

BY_HOSPITAL, BY_MODALITIES = "hospital", "modalities"


def groupings(
    about: Characteristics, patients: Sequence[str], modalities: Sequence[str]
) -> dict[str, dict[str, Integers]]:
    """The rows of each group's patients. `modalities` names each patient's combination."""
    present = Grouping(sorted(set(modalities)), dict(zip(patients, modalities, strict=True)))
    ways = {BY_HOSPITAL: about.hospitals} if about.hospitals else {}
    ways[BY_MODALITIES] = present
    ways |= {f"{name} (column)" if name in ways else name: g for name, g in about.subgroups.items()}
    found = {}
    for name, grouping in ways.items():
        rows: dict[str, list[int]] = {group: [] for group in (*grouping.groups, NOT_RECORDED)}
        for row, patient in enumerate(patients):
            rows[grouping.group_of.get(patient, NOT_RECORDED)].append(row)
        found[name] = {group: np.array(own) for group, own in rows.items() if own}
    return found


def subgroup_figures(
    ways: dict[str, dict[str, Integers]],
    labels: Integers,
    probabilities: Floats,
    sets: Mask,
    uncertain: Mask,
    classes: Sequence[str],
) -> dict[str, dict[str, Any]]:
    """The figures of `score`, with `sets`, for each group of `groupings`."""

    def figures(rows: Integers) -> dict[str, Any]:
        counts = set_counts(labels[rows], sets[rows], uncertain[rows])
        return score(labels[rows], probabilities[rows], classes) | {
            "sets": sets_of(counts, classes)
        }

    return {name: {g: figures(rows) for g, rows in groups.items()} for name, groups in ways.items()}
