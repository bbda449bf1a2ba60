"""The outputs of all modality models for a cohort: what a fusion takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mmsub.cohort import Cohort
from mmsub.parcel import Parcel
from mmsub.types import Floats, Integers, Mask

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study


@dataclass(frozen=True)
class Outputs:
    """Logits and representations, with zeros where a patient lacks a modality.

    Attributes:
        present: Patients by modalities.
        logits: Patients by modalities by classes.
        log_priors: Modalities by classes: the prior that each one's logits carry.
        representations: Only if the fusion needs them, and only of modalities that someone has.
    """

    modalities: tuple[str, ...]
    present: Mask
    logits: Floats
    log_priors: Floats
    representations: Mapping[str, Floats]

    def __len__(self) -> int:
        return len(self.present)

    @property
    def combinations(self) -> Integers:
        return combination_numbers(self.present)

    def take(self, chosen: Mask | Integers) -> "Outputs":
        return replace(
            self,
            present=self.present[chosen],
            logits=self.logits[chosen],
            representations={name: rows[chosen] for name, rows in self.representations.items()},
        )

    def only(self, combination: int) -> "Outputs":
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


def combination_members(combination: int | Integers, modalities: int) -> Mask:
    return (np.asarray(combination)[..., None] >> np.arange(modalities) & 1).astype(bool)


def combination_names(combination: int, modalities: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for bit, name in enumerate(modalities) if combination >> bit & 1)


def compute_outputs(
    study: "Study", fitted: Mapping[str, Parcel], cohort: Cohort, *, folds: Integers | None = None
) -> Outputs:
    """Run each model on the cohort. With `folds`, `fitted` holds the held-out models."""
    modalities = tuple(fitted)
    logits = np.zeros((len(cohort), len(modalities), len(study.classes)))
    representations = {}
    for column, (name, parcel) in enumerate(fitted.items()):
        if not len(cohort.inputs.get(name, ())):
            continue
        model, inputs, rows = study.modalities[name].model, cohort.inputs[name], cohort.rows[name]
        if folds is None:
            logits[rows, column] = model.logits(parcel, inputs, study)
        else:
            logits[rows, column] = model.held_out_logits(parcel, inputs, folds[rows], study)
        if study.fusion.needs_representations:
            represented = model.represent(parcel, inputs, study)
            representations[name] = np.zeros((len(cohort), represented.shape[1]), np.float32)
            representations[name][rows] = represented
    log_priors = np.stack([parcel["log_prior"] for parcel in fitted.values()])
    return Outputs(modalities, cohort.present(modalities), logits, log_priors, representations)


@dataclass(frozen=True)
class HeldOut:
    """A site's held-out patients who have a modality. `rows` are theirs in the site's cohort."""

    outputs: Outputs
    labels: Integers
    rows: Integers


def held_out_at(site: "Site", held_out: Mapping[str, Parcel]) -> HeldOut:
    def compute() -> HeldOut:
        chosen = site.members(site.study.held_out_group)
        chosen = chosen & site.cohort.present(tuple(held_out)).any(axis=1)
        cohort = site.cohort.select(chosen)
        outputs = compute_outputs(site.study, held_out, cohort, folds=site.folds[chosen])
        return HeldOut(outputs, cohort.labels, np.flatnonzero(chosen))

    return site.cached(tuple((name, parcel.digest) for name, parcel in held_out.items()), compute)
