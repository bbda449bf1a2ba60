"""Patients with their labels and modalities, and their folds, which do not depend on the site."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mmsub._util.arrays import Integers, Mask
from mmsub.inputs import Inputs
from mmsub.study import Study

NO_LABEL = -1
# Where a model is not fitted once for each inner fold, this fold alone is held out.
HELD_OUT_FOLD = 0


@dataclass(frozen=True)
class Cohort:
    """The patients of one data file, sorted by ID.

    Attributes:
        patients: IDs, as `PatientIds` spells them. Folds are drawn from these.
        labels: Each patient's position in the study's classes, or `NO_LABEL`.
        inputs: For each modality held, the inputs of those patients who have it, in the same order.
        sites: Each patient's site, where the data file has a `site_column`.
        written_ids: An ID as the user wrote it, where that differs. Outputs use this spelling.
        aliases: Samples' names that would be a patient's ID, but for a table that maps them.
        reasons: Patient, then modality: why what the files hold for that patient is unusable.
    """

    patients: Sequence[str]
    labels: Integers
    inputs: Mapping[str, Inputs]
    sites: Sequence[str] | None = None
    written_ids: Mapping[str, str] = field(default_factory=dict, repr=False)
    reasons: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)
    aliases: Mapping[str, Collection[str]] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.patients)

    @cached_property
    def rows(self) -> dict[str, Integers]:
        """For each modality held, the cohort's row of each row of its inputs."""
        row_of = {patient: row for row, patient in enumerate(self.patients)}
        return {
            name: np.array([row_of[patient] for patient in inputs.patients], dtype=np.intp)
            for name, inputs in self.inputs.items()
        }

    @cached_property
    def digest(self) -> str:
        """Changes with any patient, label, feature or detail. Ledgers store it."""
        digest = hashlib.sha256(repr((list(self.patients), self.labels.tolist())).encode())
        for name, inputs in sorted(self.inputs.items()):
            digest.update(repr((name, list(inputs.patients), inputs.layout)).encode())
            digest.update(inputs.features.tobytes())
            for details in inputs.details:
                digest.update(_content(details))
        return digest.hexdigest()

    def present(self, modalities: Sequence[str]) -> Mask:
        """Patients by `modalities`: who has which."""
        present = np.zeros((len(self), len(modalities)), dtype=bool)
        for column, name in enumerate(modalities):
            if name in self.inputs:
                present[self.rows[name], column] = True
        return present

    def select(self, chosen: Mask, modalities: Collection[str] | None = None) -> Cohort:
        """A cohort that holds nothing of the other patients, nor of other modalities."""
        rows = np.flatnonzero(chosen).tolist()
        patients = [self.patients[row] for row in rows]
        return Cohort(
            patients=patients,
            labels=self.labels[rows],
            inputs={
                name: inputs.take(np.flatnonzero(chosen[self.rows[name]]))
                for name, inputs in self.inputs.items()
                if modalities is None or name in modalities
            },
            sites=None if self.sites is None else [self.sites[row] for row in rows],
            written_ids={p: self.written_ids[p] for p in patients if p in self.written_ids},
            reasons={p: self.reasons[p] for p in patients if p in self.reasons},
            aliases={p: self.aliases[p] for p in patients if p in self.aliases},
        )


def _content(details: object) -> bytes:
    """Only what is the same after a restart, or in another folder: no address and no path."""
    if isinstance(details, np.ndarray):
        return details.tobytes()
    if isinstance(details, Mapping):
        return b"".join(
            repr(key).encode() + _content(details[key]) for key in sorted(details, key=repr)
        )
    plain = isinstance(details, str | bytes | int | float)
    return repr(details if plain else getattr(details, "digest", None)).encode()


def patient_hashes(patients: Sequence[str], *, seed: int, purpose: str) -> Integers:
    """A 64-bit number for each patient. Each `purpose` gives an independent draw."""
    digests = (
        hashlib.blake2b(f"{purpose}:{seed}:{patient}".encode(), digest_size=8).digest()
        for patient in patients
    )
    return np.frombuffer(b"".join(digests), dtype="<u8")


def inner_folds(patients: Sequence[str], study: Study) -> Integers:
    hashes = patient_hashes(patients, seed=study.seed, purpose="inner")
    return (hashes % study.inner_folds).astype(np.intp)


def merge_small_folds(sizes: Integers, *, floor: int) -> list[tuple[int, ...]]:
    """Join neighbouring folds until each has at least `floor` patients."""
    merged: list[tuple[int, ...]] = []
    pending: tuple[int, ...] = ()
    for fold in range(len(sizes)):
        pending += (fold,)
        if sizes[list(pending)].sum() >= floor:
            merged.append(pending)
            pending = ()
    return [*merged[:-1], merged[-1] + pending] if merged else [pending]
