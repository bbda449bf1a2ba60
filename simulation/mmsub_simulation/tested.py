"""What the folds' models say about their test patients, gathered over the whole cohort."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmsub.assessment.figures import figures
from mmsub.assessment.result import ALL_NAME, name_of
from mmsub.assessment.scoring import assessed_combinations, seen_with
from mmsub.assessment.tallies import tally
from mmsub.cohort import Cohort
from mmsub.metrics import confident_accuracy, score_sets
from mmsub.outputs import Outputs, combination_names, combination_numbers
from mmsub.probabilities import softmax
from mmsub.study import Study
from mmsub.types import Floats, Integers, Mask
from mmsub_server.stages import Outcome


class Tested:
    """Probabilities are NaN for a patient who lacks the modalities, or whose fold's model does.

    Attributes:
        outputs: Of each modality's own model.
        probabilities: Of the fused model, by the name of the combination that it was shown.
    """

    def __init__(self, study: Study, cohort: Cohort) -> None:
        self._study, self._labels = study, cohort.labels
        held = tuple(name for name in study.modalities if len(cohort.inputs.get(name, ())))
        shape = (len(cohort), len(held), len(study.classes))
        self.outputs = Outputs(held, np.zeros(shape[:2], bool), np.zeros(shape), np.empty(0), {})
        self.probabilities: dict[str, Floats] = {}
        self._sets: dict[str, Mask] = {}
        self._combinations: dict[str, tuple[str, ...]] = {}

    @property
    def fused(self) -> Floats:
        return self.probabilities[ALL_NAME]

    def add(self, outcome: Outcome, rows: Integers, outputs: Outputs) -> None:
        """One fold. The first decides which combinations get figures."""
        for column, name in enumerate(outputs.modalities):
            own = self.outputs.modalities.index(name)
            self.outputs.present[rows, own] = outputs.present[:, column]
            self.outputs.logits[rows, own] = outputs.logits[:, column]
        if not self._combinations:
            self._choose_combinations(outcome)
        model = outcome.model
        for name, members in self._combinations.items():
            if set(members) <= set(outputs.modalities):
                number = int(combination_numbers(np.isin(outputs.modalities, members)))
                own_rows, seen = seen_with(outputs, number)
                found = (model.logits(seen), seen.combinations)
                self.probabilities[name][rows[own_rows]] = model.calibration.probabilities(*found)
                self._sets[name][rows[own_rows]] = model.calibration.sets(*found)

    def own_models(self) -> Iterator[tuple[str, Floats]]:
        found = np.where(self.outputs.present[..., None], softmax(self.outputs.logits), np.nan)
        return zip(self.outputs.modalities, found.swapaxes(0, 1), strict=True)

    def figures(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name, probabilities in self.probabilities.items():
            if (known := ~np.isnan(probabilities).any(axis=1)).any():
                labels, classes = self._labels[known], self._study.classes
                found[name] = figures(tally(labels, probabilities[known]), classes) | {
                    "confident_accuracy": confident_accuracy(labels, probabilities[known]),
                    "sets": score_sets(labels, self._sets[name][known], classes),
                }
        return found

    def _choose_combinations(self, outcome: Outcome) -> None:
        modalities, shape = outcome.training.modalities, self.outputs.logits[:, 0].shape
        for number in assessed_combinations(outcome.training):
            name = name_of(number, modalities)
            self._combinations[name] = combination_names(number, modalities)
            self.probabilities[name] = np.full(shape, np.nan)
            self._sets[name] = np.zeros(shape, bool)
