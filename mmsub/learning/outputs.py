"""The outputs of all modality models for a cohort: what a fusion takes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.federation.terms import Terms

# With totals of their own: all that five modalities have.
MOST_COMBINATIONS = 31


@dataclass(frozen=True)
class Outputs:
    """Logits and representations, with zeros where a patient lacks a modality.

    Attributes:
        present: Patients by modalities.
        logits: Patients by modalities by classes.
        log_priors: Modalities by classes: the prior that each one's logits carry.
        representations: Only if the fusion needs them, and only of modalities that someone has.
        device: That of the inputs.
    """

    modalities: tuple[str, ...]
    present: Mask
    logits: Floats
    log_priors: Floats
    representations: Mapping[str, Floats]
    device: str | None = None

    def __len__(self) -> int:
        return len(self.present)

    @property
    def combinations(self) -> Integers:
        return combination_numbers(self.present)

    def take(self, chosen: Mask | Integers) -> Outputs:
        return replace(
            self,
            present=self.present[chosen],
            logits=self.logits[chosen],
            representations={name: rows[chosen] for name, rows in self.representations.items()},
        )

    def only(self, combination: int) -> Outputs:
        """As if nobody had the modalities outside `combination`."""
        kept = combination_members(combination, len(self.modalities))
        return replace(
            self,
            present=self.present & kept,
            logits=self.logits * kept[:, None],
            representations={
                name: rows
                for name, rows in self.representations.items()
                if kept[self.modalities.index(name)]
            },
        )


def combination_numbers(present: Mask) -> Integers:
    """A combination of modalities is a number whose bit `i` stands for modality `i`."""
    return present @ (1 << np.arange(present.shape[-1]))


def check_combinations(combinations: Collection[int], modalities: int, terms: Terms) -> None:
    known = {number for number in combinations if 0 <= number < 2**modalities}
    distinct = 0 < len(known) == len(combinations)
    terms.require(distinct and len(known) <= MOST_COMBINATIONS + 1, "these combinations")


def combination_members(combination: int | Integers, modalities: int) -> Mask:
    return (np.asarray(combination)[..., None] >> np.arange(modalities) & 1).astype(bool)


def combination_names(combination: int, modalities: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for bit, name in enumerate(modalities) if combination >> bit & 1)
