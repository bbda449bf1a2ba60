"""What a modality is handed while it reads a site's files, and whose each sample is."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field

from mmsub._util.errors import MmsubError, Problems
from mmsub.readers.spelling import clean, outside, some

# R writes a barcode with dots. The two digits after the patient are the sample's type.
_BARCODE = re.compile(r"TCGA[-._ ]([A-Z0-9]{2})[-._ ]([A-Z0-9]{4})(?:[-._ ](\d\d).*|[-._ ]\D.*)?")
_PRIMARY_TUMOUR_TYPES = (None, "01", "03", "09")
_SLIDE_SUFFIX = re.compile(r"\.(SVS|TIFF?|NDPI|MRXS|SCN|BIF|VMS|CZI|DCM|H5)$")
_SPREADSHEET_DECIMAL = re.compile(r"(?<=\d)\.0$")


def _spell(name: str) -> str:
    name = clean(name).upper()
    return _SPREADSHEET_DECIMAL.sub("", name) if name[:-2].isdecimal() else name


class PatientIds:
    """Spells each patient's ID one way: in capitals, with leading zeros, without stray spaces.

    Args:
        samples: Each sample's patient, or None for a sample to leave out.
        pattern: A regular expression whose first group is the patient in a sample's name.
        ignore: Samples and patients to leave out.
    """

    def __init__(
        self,
        samples: Mapping[str, str | None] | None = None,
        *,
        pattern: str | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self._samples = {
            _SLIDE_SUFFIX.sub("", _spell(sample)): patient
            for sample, patient in (samples or {}).items()
        }
        self._pattern = re.compile(pattern, re.IGNORECASE) if pattern else None
        self._ignored = {_spell(name) for name in ignore}
        self.written: dict[str, str] = {}

    def patient_of(self, name: str, *, is_sample: bool = True) -> str | None:
        """None for a sample that is no primary tumour, and for whatever is ignored."""
        written: str | None = clean(name)
        sample = _spell(name)
        if is_sample and (stem := _SLIDE_SUFFIX.sub("", sample)) in self._samples:
            written = self._samples[stem]
        elif is_sample and self._pattern and (found := self._pattern.search(clean(name))):
            written = found[1] or written
        if written is None or sample in self._ignored:
            return None
        patient = _spell(written)
        if any(
            barcode and barcode[3] not in _PRIMARY_TUMOUR_TYPES
            for barcode in map(_BARCODE.fullmatch, {sample, patient})
        ):
            return None
        if barcode := _BARCODE.fullmatch(patient):
            patient = f"TCGA-{barcode[1]}-{barcode[2]}"
        elif written.upper() == patient:
            self.written.setdefault(patient, written)
        return None if patient in self._ignored else patient


@dataclass
class Reading:
    """The reading of one modality, or of the labels. Nothing in it leaves the site.

    Attributes:
        name: The modality's name in the study.
        wanted: The patients worth reading, or None for all. Others are dropped afterwards.
        problems: Errors that need not stop the reading. They are all raised at its end.
        fields: The columns that the site's policy allows, or None for all.
        seen: Every patient that the files name, wanted or not.
        left_out: Samples that are not primary tumours, or that the data file ignores.
    """

    name: str = ""
    ids: PatientIds = field(default_factory=PatientIds)
    wanted: Set[str] | None = None
    for_training: bool = True
    problems: Problems = field(default_factory=Problems)
    fields: Collection[str] | None = None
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

    def check_allowed(self, headings: Iterable[str], origin: str) -> None:
        """Refuse to read columns, under the file's own `headings`, that the policy lacks."""
        if self.fields is not None and (others := outside(headings, self.fields)):
            raise MmsubError(
                f"The study would read {some(others)} from {origin}, which the policy's fields "
                "lack. Add them to the policy only if the study may use them."
            )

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
