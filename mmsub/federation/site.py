"""What a question can see at a site."""

from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmsub._util.arrays import Integers, Mask
from mmsub.data.cohort import HELD_OUT_FOLD, Cohort, inner_folds
from mmsub.inputs import Inputs
from mmsub.study import Study
from mmsub.study.schema import Group


class Site:
    """One hospital's patients, under the study that it approved.

    Folds and seeds come from that study, so no question can choose others.

    Args:
        folder: Where results that stay at the site are written. With None, none are.
    """

    def __init__(
        self, name: str, study: Study, cohort: Cohort, *, folder: Path | None = None
    ) -> None:
        self.name = name
        self.study = study
        self.cohort = cohort
        self.folder = folder
        self._of_patient: dict[int, Site] = {}
        self._this_round: dict[Hashable, Any] = {}
        self._last_round: dict[Hashable, Any] = {}

    @cached_property
    def folds(self) -> Integers:
        return inner_folds(self.cohort.patients, self.study)

    def members(self, group: Group) -> Mask:
        if group == "all":
            return np.ones(len(self.cohort), dtype=bool)
        return (self.folds == HELD_OUT_FOLD) == (group == "held_out")

    def inputs(self, modality: str) -> Inputs:
        return self.cohort.inputs[modality]

    def labels_of(self, modality: str) -> Integers:
        return self.cohort.labels[self.cohort.rows[modality]]

    def folds_of(self, modality: str) -> Integers:
        return self.folds[self.cohort.rows[modality]]

    @cached_property
    def without_patients(self) -> Site:
        if not len(self.cohort):
            return self
        nobody = self.cohort.select(np.zeros(len(self.cohort), dtype=bool))
        return Site(self.name, self.study, nobody, folder=self.folder)

    def of_patient(self, row: int) -> Site:
        """A site that holds this one patient and nothing else."""
        if row not in self._of_patient:
            alone = self.cohort.select(np.arange(len(self.cohort)) == row)
            self._of_patient[row] = Site(self.name, self.study, alone)
        return self._of_patient[row]

    def cached[Value](self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Keep a value for as long as every round asks for it. A restart forgets it."""
        if key not in self._this_round:
            self._this_round[key] = self._last_round.pop(key) if key in self._last_round else make()
        return self._this_round[key]

    def end_round(self) -> None:
        self._last_round, self._this_round = self._this_round, {}
        for site in self._of_patient.values():
            site.end_round()
