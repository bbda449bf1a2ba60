"""What a modality is handed while it reads a site's files."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field

from mmsub.errors import Problems
from mmsub.readers.patients import PatientIds


@dataclass
class Reading:
    """The reading of one modality, or of the labels. Nothing in it leaves the site.

    Attributes:
        name: The modality's name in the study.
        wanted: The patients worth reading, or None for all. Others are dropped afterwards.
        problems: Errors that need not stop the reading. They are all raised at its end.
        seen: Every patient that the files name, wanted or not.
        left_out: Samples that are not primary tumours, or that the data file ignores.
    """

    name: str = ""
    ids: PatientIds = field(default_factory=PatientIds)
    wanted: Set[str] | None = None
    for_training: bool = True
    problems: Problems = field(default_factory=Problems)
    seen: set[str] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)
    reasons: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def patient_of(self, name: str, *, is_sample: bool = True) -> str | None:
        """The patient of a sample or of a slide's file stem. None if the sample is left out."""
        patient = self.ids.patient_of(name, is_sample=is_sample)
        if patient is None:
            self.left_out.add(name)
        else:
            self.seen.add(patient)
        return patient

    def wants(self, patient: str | None) -> bool:
        return patient is not None and (self.wanted is None or patient in self.wanted)

    def unusable(self, patient: str, reason: str) -> None:
        """Say why a patient in the files gets no row. Patients are counted by `reason`."""
        self.reasons[patient] = reason

    def note(self, text: str) -> None:
        """Something that `mmsub check` should tell the user."""
        self.notes.append(text)

    def count(self, what: str, number: int = 1) -> None:
        """Add to a tally that `mmsub check` prints as `<what>: <number>`."""
        if number:
            self.counts[what] += number
