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
_FILE_SUFFIXES = re.compile(
    r"(\.(SVS|OME|TIFF?|BTF|TF8|NDPI|MRXS|SCN|BIF|VMS|CZI|DCM|H5|GZ|TSV|CSV|TXT|XLSX?|PARQUET"
    r"|SEG|SEGMENTS|CNS|CNR|CALL|GENEMETRICS|MAF)){1,4}$",
    re.IGNORECASE,
)
_SPREADSHEET_DECIMAL = re.compile(r"(?<=\d)\.0$")
_NOT_PRIMARY_NAME = re.compile(
    r"\d[-._ ]N$|[-._ \d](NAT|NORM|MET)\d?$"
    r"|(?<![A-Z])(NORMAL|GERMLINE|BLOOD|METASTASIS|METASTATIC|RELAPSE|RECURRENCE)(?![A-Z])"
)
# A tumour that was called against its normal is often named after both.
_AGAINST_NORMAL = re.compile(r"([-._ ]VS[-._ ]|(?<=TUMOR)|(?<=TUMOUR)).*")


def spell_id(name: str) -> str:
    name = clean(name).upper()
    return _SPREADSHEET_DECIMAL.sub("", name) if name[:-2].isdecimal() else name


def sample_name(file_name: str) -> str:
    """A sample goes by its file's name, without the suffixes of formats."""
    return _FILE_SUFFIXES.sub("", clean(file_name))


def sample_key(name: str) -> str:
    return spell_id(sample_name(name))


@dataclass
class Register:
    """What a data file's tables say about who is who. Samples go by `sample_key`.

    Attributes:
        patients: The IDs in columns that are headed as patients'.
        named: Those, and the IDs of every other row.
        owners: For each sample, the patients whose rows list it.
        listed_in: The table that lists each sample.
        is_primary: Whether a sample is a primary tumour, where some table says.
        without_primary: Patients of whom a table lists only other samples.
        in_doubt: The patients of a table that lists no primary tumour at all, and that table.
    """

    patients: set[str] = field(default_factory=set)
    named: set[str] = field(default_factory=set)
    owners: dict[str, set[str]] = field(default_factory=dict)
    listed_in: dict[str, str] = field(default_factory=dict)
    is_primary: dict[str, bool] = field(default_factory=dict)
    without_primary: set[str] = field(default_factory=set)
    in_doubt: dict[str, str] = field(default_factory=dict)

    def lacks_primary(self, patient: str) -> bool:
        """True if a sample under the patient's own ID must be one that is no primary tumour."""
        if patient in self.in_doubt:
            raise MmsubError(
                f"{self.in_doubt[patient]} lists no primary tumour, so the sample of {patient} in "
                "another file may be none either. If it is none, list it under patient_ids.ignore. "
                "If it is one, add a row for it to that table, or take the table out."
            )
        return patient in self.without_primary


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
        self._samples = {sample_key(name): patient for name, patient in (samples or {}).items()}
        self._pattern = re.compile(pattern, re.IGNORECASE) if pattern else None
        self._ignored = {spell(name) for name in ignore for spell in (spell_id, sample_key)}
        self.has_rules = bool(samples or pattern)
        self.register = Register()
        self.written: dict[str, str] = {}
        self.aliases: dict[str, set[str]] = {}

    def patient_of(self, name: str, *, is_sample: bool = True) -> str | None:
        """None for a sample that is no primary tumour, and for whatever is ignored."""
        written: str | None = clean(name)
        if is_sample and sample_key(name) not in self._ignored:
            written = self._owner(name)
            if self.is_left_out(name):
                return None
        if written is None or not self._ignored.isdisjoint((spell_id(name), sample_key(name))):
            return None
        patient = spell_id(written)
        if barcode := _BARCODE.fullmatch(patient):
            if barcode[3] not in _PRIMARY_TUMOUR_TYPES:
                return None
            patient = f"TCGA-{barcode[1]}-{barcode[2]}"
        elif written.upper() == patient:
            self.written.setdefault(patient, written)
        return None if patient in self._ignored else patient

    def is_left_out(self, name: str) -> bool:
        """True if the data file, any table or its own name says that a sample is not to be used."""
        sample, register = sample_key(name), self.register
        barcode = _BARCODE.fullmatch(sample)
        if sample in self._ignored or (barcode and barcode[3] not in _PRIMARY_TUMOUR_TYPES):
            return True
        # Where several patients have a sample "2", the name is no one sample's.
        if sample in register.is_primary and len(register.owners.get(sample, ())) < 2:
            return not register.is_primary[sample]
        if barcode or sample in register.patients:
            return False
        return _NOT_PRIMARY_NAME.search(_AGAINST_NORMAL.sub("", sample)) is not None

    def is_known(self, name: str) -> bool:
        """True if some table names this patient or sample, or if it is a TCGA barcode."""
        sample = sample_key(name)
        found = self._pattern.search(clean(name)) if self._pattern else None
        return (
            any(sample in names for names in (self._samples, self.register.owners))
            or spell_id((found and found[1]) or name) in self.register.named
            or _BARCODE.fullmatch(sample) is not None
        )

    def _owner(self, name: str) -> str | None:
        sample, register = sample_key(name), self.register
        if sample in self._samples:
            return self._samples[sample]
        if self._pattern and (found := self._pattern.search(clean(name))):
            is_normal = re.fullmatch(r"[-._ ]?N\d?", found.string[found.end(1) :], re.IGNORECASE)
            return None if is_normal and not register.is_primary.get(sample) else found[1] or name
        owners = set() if self.has_rules else register.owners.get(sample, set())
        is_patient = sample in register.patients
        if not owners or (is_patient and (len(owners) > 1 or sample in map(spell_id, owners))):
            return None if register.lacks_primary(sample) else clean(name)
        origin = register.listed_in[sample]
        if is_patient:
            raise MmsubError(
                f"{name!r} could be either a patient, or the sample that {origin} lists for "
                f"patient {min(owners)}. If your other files name samples, add `patient_ids: "
                "{table: {path: PATH}}` to the data file, with that table's path. If they name "
                "patients, add `patient_ids: {pattern: '(.+)'}`."
            )
        if len(owners) > 1:
            raise MmsubError(
                f"{origin} lists the sample {name!r} for the patients {some(sorted(owners))}. "
                "Correct it."
            )
        # A study that leaves that table unread takes the sample for the patient.
        self.aliases.setdefault(spell_id(min(owners)), set()).add(spell_id(name))
        return min(owners)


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
