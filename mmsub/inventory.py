"""The first stage: counting patients. The counts decide what else may be asked."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmsub.federation.question import Noise, PatientSum, Scope
from mmsub.federation.steps import Steps, ask
from mmsub.layout import Layout
from mmsub.outputs import combination_numbers
from mmsub.types import Floats, Integers, Mask, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study


@dataclass(frozen=True)
class Inventory:
    """Study-wide counts. Under differential privacy they are noisy, and rounded.

    Attributes:
        classes: Patients in each class.
        modality_classes: The same, among those who have each modality.
        modality_folds: For each modality, its patients in each inner fold.
        held_out_combinations: Held-out patients by the exact combination that they have, numbered
            over the keys of `layouts`.
    """

    layouts: Mapping[str, Layout]
    classes: Integers
    modality_classes: Mapping[str, Integers]
    modality_folds: Mapping[str, Integers]
    held_out_combinations: Integers

    def patients(self, modality: str) -> int:
        return int(self.modality_classes[modality].sum())

    def held_out_with(self, combination: int) -> int:
        """Held-out patients who have at least the modalities of `combination`, and at least one."""
        numbers = np.arange(len(self.held_out_combinations))
        covered = (numbers & combination == combination) & (numbers > 0)
        return int(self.held_out_combinations[covered].sum())


class PatientCounts(PatientSum):
    modalities: tuple[str, ...]

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def shapes(self, study: "Study") -> Shapes:
        count = len(self.modalities)
        return {
            "classes": (count + 1, len(study.classes)),
            "folds": (count, study.inner_folds),
            "combinations": (2**count,),
        }

    def sensitivity(self) -> float:
        return math.sqrt(2 * len(self.modalities) + 2)

    def rows(self, site: "Site", chosen: Mask) -> Iterator[Floats]:
        study, present = site.study, site.cohort.present(self.modalities)
        counted = np.column_stack([present, present.any(axis=1)])
        classes = site.cohort.labels[:, None] == np.arange(len(study.classes))
        folds = site.folds[:, None] == np.arange(study.inner_folds)
        combinations = combination_numbers(present)[:, None] == np.arange(2 ** present.shape[1])
        parts = [
            *(classes & has[:, None] for has in counted.T),
            *(folds & has[:, None] for has in present.T),
            combinations & site.members(study.held_out_group)[:, None],
        ]
        yield np.hstack(parts)[chosen].astype(np.float32)


def take_inventory(layouts: Mapping[str, Layout], noise: Noise | None) -> Steps[Inventory]:
    modalities = tuple(layouts)
    question = PatientCounts(modalities=modalities, noise=noise)
    total = yield from ask(question)
    if noise:
        # Most combinations have nobody, and their noise would otherwise add up to many patients.
        deviation = noise.multiplier * question.sensitivity()
        faint = total["combinations"] < min(2 * deviation, total["combinations"][1:].max())
        shares = np.where(faint, 0, total["combinations"].clip(1))
        shares[0] = 0
        # The class counts give the number of held-out patients with less noise than these do.
        held_out = total["classes"][-1].sum() / total["folds"].shape[1]
        total["combinations"] = held_out * shares / shares.sum()
    counts = {name: np.rint(values).clip(0).astype(np.int64) for name, values in total.items()}
    return Inventory(
        layouts=layouts,
        classes=counts["classes"][-1],
        modality_classes=dict(zip(modalities, counts["classes"][:-1], strict=True)),
        modality_folds=dict(zip(modalities, counts["folds"], strict=True)),
        held_out_combinations=counts["combinations"],
    )
