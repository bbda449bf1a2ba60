"""Calibrated probabilities and prediction sets, for any combination of modalities."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask, softmax
from mmsub.federation.bundle import ArrayBundle
from mmsub.learning.outputs import combination_names

# Stands for every patient with all that they have, and serves combinations below the floors.
ALL = 0
ALL_NAME = "all available"
PLAIN_NAME = "all available, by a plain sum"
# A class with at least this share of the call's probability is about as likely.
CLOSE = 0.5


@dataclass(frozen=True)
class Calibration:
    """One row for each of `combinations`, of which the first is `ALL`.

    Attributes:
        sharpness: The factor on the fused logits: one over the temperature.
        thresholds: By classes: the probability from which a class is in the set.
        set_sharpness: The factor at which the thresholds were measured. A private training has
            one release for both, so it measures them before it knows `sharpness`.
        usual_size: The mean number of modalities that a held-out patient had.
        offsets: By classes: what a site's recalibration adds to the sharpened logits. A set's
            promise holds within each class, whatever the class shares, so sets ignore them.
    """

    combinations: Integers
    sharpness: Floats
    thresholds: Floats
    set_sharpness: Floats
    usual_size: float
    offsets: Floats | None = None

    @classmethod
    def none(cls) -> Calibration:
        """Leaves the probabilities as they are, and rules no class out."""
        return cls(np.array([ALL]), np.ones(1), np.zeros((1, 1)), np.ones(1), 0)

    @classmethod
    def from_bundle(cls, bundle: ArrayBundle) -> Calibration:
        values: dict[str, Any] = {name: array[()] for name, array in bundle.arrays.items()}
        return cls(**values)

    def bundle(self) -> ArrayBundle:
        return ArrayBundle({name: value for name, value in vars(self).items() if value is not None})

    def factors(self, combinations: Integers) -> Floats:
        """Each patient's sharpness."""
        return self.sharpness[self._rows(combinations)]

    def logits(self, logits: Floats, combinations: Integers) -> Floats:
        sharpened = logits * self.factors(combinations)[:, None]
        return sharpened if self.offsets is None else sharpened + self.offsets

    def probabilities(self, logits: Floats, combinations: Integers) -> Floats:
        return softmax(self.logits(logits, combinations))

    def set_scores(self, logits: Floats, combinations: Integers) -> Floats:
        """The probabilities that the thresholds apply to."""
        return softmax(logits * self.set_sharpness[self._rows(combinations), None])

    def thresholds_for(self, combinations: Integers) -> Floats:
        """Patients by classes."""
        distinct, which = np.unique(combinations, return_inverse=True)
        found = np.zeros((len(distinct), self.thresholds.shape[1]))
        for row, combination in zip(found, distinct, strict=True):
            row[:] = self._thresholds(combination)
        return found[which]

    def sets(self, logits: Floats, combinations: Integers) -> Mask:
        """Patients by classes. The predicted class is always in the set."""
        members = self.set_scores(logits, combinations) >= self.thresholds_for(combinations)
        members[np.arange(len(logits)), self.logits(logits, combinations).argmax(axis=1)] = True
        return members

    def _rows(self, combinations: Integers) -> Integers:
        # With no match, argmax gives the first row.
        return (combinations[:, None] == self.combinations).argmax(axis=1)

    def _thresholds(self, combination: int) -> Floats:
        if combination in self.combinations:
            return self.thresholds[self.combinations.tolist().index(combination)]
        # The shared thresholds are too bold for fewer modalities than usual, so they move towards
        # those of the combination's largest parts that have their own.
        shared = self.thresholds[0]
        sizes = np.bitwise_count(self.combinations) * (self.combinations & ~combination == 0)
        if not 0 < sizes.max() < self.usual_size:
            return shared
        careful = np.minimum(shared, self.thresholds[sizes == sizes.max()].min(axis=0))
        way = (np.bitwise_count(combination) - sizes.max()) / (self.usual_size - sizes.max())
        # A threshold rises late with the evidence, and a straight line covered rare classes badly.
        return careful + min(way, 1) ** 3 * (shared - careful)


def contenders(probabilities: Floats) -> Mask:
    """Patients by classes: the call, and each class that is about as likely."""
    return probabilities >= CLOSE * probabilities.max(axis=1, keepdims=True)


@dataclass(frozen=True)
class Assessment:
    """The calibration and references go into the model, and the rest into the report.

    Attributes:
        figures: By the name of the combination, from the totals of held-out patients.
        sites: The patients and accuracy of each site that shares its own figures.
    """

    calibration: Calibration
    references: Mapping[str, ArrayBundle]
    figures: Mapping[str, dict[str, Any]]
    sites: Mapping[str, dict[str, Any]] = field(default_factory=dict)


def name_of(combination: int, modalities: tuple[str, ...]) -> str:
    return ALL_NAME if combination == ALL else "+".join(combination_names(combination, modalities))
