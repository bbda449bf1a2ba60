"""Going through a user's columns: the classes, each possible field, and what to keep out."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub._util.progress import tracked
from mmsub.modalities.clinical.values import read_band
from mmsub.readers.headings import EVENT_HEADINGS, ID_HEADINGS, OUTCOME_WORDS, heading_words
from mmsub.readers.records import Records
from mmsub.readers.spelling import (
    decimal_mark,
    heading_key,
    is_missing,
    parse_number,
    some,
    value_key,
)
from mmsub.study.schema import MAX_CLASSES

_MAX_CATEGORIES = 20
_MAX_RANKS = 30
_MAX_ORDINAL_NUMBERS = 6
_MIN_SHARE_NUMBERS = 0.9
_ROMAN = {"0": 0, "i": 1, "ii": 2, "iii": 3, "iv": 4}
_GRADED = re.compile(r"(stage|grade|[cp]?[tnmg]|<|>|)(\d+|iv|i{1,3})(?:[-+%(a-d]|mi|$).*")
_UNASSESSED = re.compile(r"(stage|grade|[cp]?[tnmg])x|indeterminate.*")
_SCALES = (
    ("verylow", "low", "intermediate", "medium", "moderate", "high", "veryhigh"),
    ("absent", "weak", "mild", "moderate", "strong", "severe"),
    ("never", "former", "current"),
)
_MIN_SHARE_FILLED = 0.1
_MIN_SHARE_DIFFERENT = 0.02
_MIN_PATIENTS_TO_JUDGE = 10
# A column may tell this much less than all of the label and still be a copy of it.
_LEAK_TOLERANCE = 0.05
_OUTCOME = "an outcome, unknown at diagnosis"
_BY_HEADING = {
    "an identifier": "id|ids|identifier|uuid|barcode|mrn|accession|file name|filename|url|initials"
    "|(patient|first|last|full|family|given) name|surname|address|phone|e ?mail|zip|post ?code"
    "|(patient|case|record|sample|hospital|nhs) (no|nr|number)|^name$",
    _OUTCOME: OUTCOME_WORDS,
    "a treatment, which the subtype decides": "\\w*therap\\w*|treat\\w*|\\w*adjuvant|drugs?"
    "|chemo\\w*|radiation|surgery|surgical|regimen|dose",
    "the database's bookkeeping": "redcap|data access group|dag|complete$|completed by|instance"
    "|(entered|created|updated|modified|reviewed|abstracted) (by|on|at)|user ?name|pathologist"
    "|surgeon|physician|locked|verified|data source|(form|record|entry) status|repeat instrument",
    "a date": "date|dob|birth|days (to|from|last)|(?<!age )(?<!per )year|timestamp",
    "about the site or the handling of samples": "hospital|cent(er|re)|institut\\w+|clinic|cohort"
    "|source site|^site$|(study|recruiting|enrol\\w+) site|site (code|name|no|number)|facility|lab$"
    "|laboratory|tss|scanner|batch|plate|vial|consent|freez\\w+|ffpe|oct embedded|collection"
    "|procurement|specimen|samples?|version|method|scale (used|other)|project"
    "|staging (system|edition)",
    "derived from genomics, which a site may lack": "fraction genome|mutation count|tmb|aneuploidy"
    "|msi(sensor)? .*score|genetic ancestry",
    "another call of the subtype": "(?<!histologic )(?<!histological )subtypes?|pam 50"
    "|cluster|intclust|(three|3) ?gene|threegene|claudin|intrinsic|molecular (class\\w*|type)"
    "|surrogate|prosigna|blueprint|scmgene|scmod",
}
_PATTERNS = {why: re.compile(rf"\b(?:{words})\b") for why, words in _BY_HEADING.items()}
_DATE = re.compile(
    r"\d{1,4}[-/.](\d{1,2}|[a-z]{3})[-/.]\d{1,4}([ t].*)?|(19|20)\d\d([-/]?[01]\d([0-3]\d)?)"
    r"|(\d{1,2} )?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -](\d{1,2},? )?\d{2,4}",
    re.IGNORECASE,
)
_NO_CLASS = re.compile(
    r"nc|n/c|(un|not|non)(classif|assign|determin|evalua|call)\w*|indeterminate|inconclusive"
    r"|equivocal|ambiguous|(qc)?fail(ed)?|invalid|insufficient\w*|no(call|result)"
)
_PLAIN_VALUES = {
    "yes",
    "positive",
    "negative",
    "pos",
    "neg",
    "other",
    "high",
    "low",
    "intermediate",
}
_CODE = re.compile(r"9+|9+[78]|8{2,}|7{2,}|9{2,}\.9+|-(1|8+|9+)")
MIN_CLASS_SIZE = 5


@dataclass(frozen=True)
class Proposal:
    """A field's section of the study, the site's own codes for the data file, and a remark."""

    section: dict[str, Any]
    codes: dict[str, str | None] = field(default_factory=dict)
    remark: str = ""


def spellings(values: Iterable[str]) -> Counter[str]:
    """How often each value occurs, under its most common spelling."""
    usual: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for value, count in sorted(Counter(values).items(), key=lambda pair: (-pair[1], pair[0])):
        counts[usual.setdefault(value_key(value), value)] += count
    return counts


def as_numbers(values: Mapping[str, str], mark: str) -> dict[str, float] | None:
    """Each patient's number, if nearly all of the values are numbers."""
    parsed = {value: parse_number(value.removesuffix("%"), mark) for value in set(values.values())}
    numbers = {p: number for p, value in values.items() if (number := parsed[value]) is not None}
    return numbers if numbers and len(numbers) >= _MIN_SHARE_NUMBERS * len(values) else None


def codes_for_missing(numbers: Mapping[str, float]) -> set[float]:
    """Numbers such as 999 or -1 that lie apart from all the others."""
    counts = Counter(numbers.values())
    likely = {number for number in counts if _CODE.fullmatch(f"{number:g}")}
    others = counts.keys() - likely
    if len(others) < 2:
        return set()
    lowest, highest = min(others), max(others)

    def is_code(number: float) -> bool:
        if number < 0:
            # Of the levels -1, 0, 1 and 2, none is a code.
            is_level = number == -1 and lowest == 0 and len(others) < 4
            return (lowest >= 0 and not is_level) or number < min(3 * lowest, -50)
        is_common = counts[number] >= max(3, len(numbers) / 20)
        return number >= 2 * highest or (is_common and number >= 1.15 * highest and number > 9)

    return set(filter(is_code, likely))


def propose(
    heading: str, values: Mapping[str, str], numbers: Mapping[str, float] | None
) -> Proposal | None:
    """None if the column has too few common values to be a field."""
    if numbers is not None and len(set(numbers.values())) > _MAX_ORDINAL_NUMBERS:
        return _numerical(heading, values, numbers)
    counts = spellings(values.values())
    missing = sorted(value for value in counts if _UNASSESSED.fullmatch(value_key(value)))
    for value in missing:
        del counts[value]
    extras = {"missing": missing} if missing else {}
    if 2 < len(counts) <= _MAX_RANKS and (ranks := _ranks(counts)):
        section = {"type": "ordinal", "categories": sorted(counts, key=ranks.__getitem__)}
        remark = "if these numbers are codes, make it categorical" if numbers else ""
        return Proposal(section | extras, remark=remark)
    # The study file is shared, and a rare value could point to a patient.
    floor = min(10, max(2, len(values) // 20))
    categories = [value for value, count in counts.most_common(_MAX_CATEGORIES) if count >= floor]
    rare = sorted(counts.keys() - set(categories))
    other = next((value for value in categories if value_key(value) == "other"), "Other")
    if rare and other not in categories:
        categories.append(other)
    if len(categories) < 2:
        return None
    return Proposal(
        {"type": "categorical", "categories": categories} | extras,
        dict.fromkeys(rare, other),
        f"the data file maps the rare {some(rare, 3)} to {other}" if rare else "",
    )


def _ranks(values: Iterable[str]) -> dict[str, tuple[float, str]] | None:
    """Each value's place, if they are numbers, stages, grades, bands or words of a scale."""
    keys = {value: value_key(value) for value in values}
    numbers = {value: parse_number(value.replace(",", "."), ".") for value in keys}
    if None not in numbers.values():
        return {value: (number or 0, value) for value, number in numbers.items()}
    for scale in _SCALES:
        if all(key in scale for key in keys.values()):
            return {value: (scale.index(key), key) for value, key in keys.items()}
    ranks = {}
    for value, key in keys.items():
        if not (graded := _GRADED.fullmatch(key)):
            return None
        number = _ROMAN[graded[2]] if graded[2] in _ROMAN else int(graded[2])
        ranks[value] = (number + {"<": -0.5, ">": 0.5}.get(graded[1], 0), key)
    return ranks


def _numerical(heading: str, values: Mapping[str, str], numbers: Mapping[str, float]) -> Proposal:
    lowest, highest = min(numbers.values()), max(numbers.values())
    section: dict[str, Any] = {"type": "numerical"}
    if any(value.endswith("%") for value in values.values()):
        section["unit"] = "%"
    if re.search(r"(?<![a-z])age(?![a-z])", heading.lower()) and 0 <= lowest < highest <= 120:
        section |= {"unit": "years", "range": [0, 120]}
    elif "unit" in section and 0 <= lowest < highest <= 100:
        section["range"] = [0, 100]
    else:
        section["range"] = [-_round_up(-lowest), _round_up(highest)]
    texts = sorted({value for patient, value in values.items() if patient not in numbers})
    texts = [text for text in texts if not read_band(text, section.get("unit"))]
    remark = f"the data file takes {some(texts, 3)} as missing" if texts else ""
    return Proposal(section, dict.fromkeys(texts), remark)


def _round_up(number: float) -> float:
    """A round number well beyond `number`: it leaves room for other sites, and is nobody's."""
    if number <= 0:
        return 0
    power = 10 ** math.floor(math.log10(1.5 * number))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= 1.5 * number)


def reason_in_heading(heading: str, label_heading: str) -> str | None:
    words = " ".join(heading_words(heading))
    label = " ".join(heading_words(label_heading))
    if heading_key(heading) == heading_key(label_heading):
        return "the label"
    if label and re.search(rf"(?<!\bat )(?<!\bto )\b{label}\b", words):
        return "named after the label, so it probably gives it away"
    if re.search(r"\bage\b", words):
        return _OUTCOME if re.search(rf"\b({OUTCOME_WORDS}|last)\b", words) else None
    return next((why for why, pattern in _PATTERNS.items() if pattern.search(words)), None)


def reason_in_values(
    values: Mapping[str, str], numbers: Mapping[str, float] | None, labels: Mapping[str, str]
) -> str | None:
    """`values` and, if they are numbers, `numbers` hold the labelled patients who have one."""
    written, counts = Counter(values.values()), Counter(map(value_key, values.values()))
    if not values:
        return "empty"
    if len(values) < max(2, _MIN_SHARE_FILLED * len(labels)):
        return f"filled in for only {len(values):,} of {len(labels):,} patients"
    if len(values) - max(counts.values()) < max(1, _MIN_SHARE_DIFFERENT * len(values)):
        return "nearly constant"
    if 2 * sum(n for value, n in written.items() if _DATE.fullmatch(value)) > len(values):
        return "a date"
    if numbers is None and len(counts) > max(_MIN_PATIENTS_TO_JUDGE, len(values) / 2):
        return "an identifier or free text"
    if numbers is not None and _are_serial_numbers(sorted(numbers.values())):
        return "an identifier"
    if numbers is None and _names_classes(counts, labels):
        return "another call of the subtype"
    return _leak(values, numbers, labels)


def _names_classes(counts: Counter[str], labels: Mapping[str, str]) -> bool:
    """True if most values are the names of classes. Yes, Positive or 2 could be anything's."""
    classes = {value_key(label) for label in set(labels.values())} - _PLAIN_VALUES
    names = {name for name in classes if len(name) > 2 and not name.isdecimal()}
    shared = {value: name for value in counts for name in names if value.startswith(name)}
    return (
        len(set(shared.values())) > 1 and 2 * sum(map(counts.__getitem__, shared)) > counts.total()
    )


def _are_serial_numbers(numbers: Sequence[float]) -> bool:
    if len(numbers) < 3 * _MIN_PATIENTS_TO_JUDGE or not all(n.is_integer() for n in numbers):
        return False
    steps = [after - before for before, after in pairwise(numbers)]
    same_length = numbers[0] >= 100_000 and len(str(numbers[0])) == len(str(numbers[-1]))
    return min(steps) > 0 and (same_length or 2 * steps.count(1) > len(steps))


def _leak(
    values: Mapping[str, str], numbers: Mapping[str, float] | None, labels: Mapping[str, str]
) -> str | None:
    if len(values) < _MIN_PATIENTS_TO_JUDGE:
        return None
    groups: dict[str, Hashable] = {patient: value_key(value) for patient, value in values.items()}
    if numbers is not None and len(set(numbers.values())) > _MIN_PATIENTS_TO_JUDGE:
        groups = dict(_runs(numbers, labels))
    own_labels = [labels[patient] for patient in groups]
    classes: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for (group, label), count in Counter(zip(groups.values(), own_labels, strict=True)).items():
        classes[group][label] = count
    sizes = Counter(own_labels)
    if len(sizes) == 1:
        (only,) = sizes
        # Where nearly everyone has one class, that can be chance.
        chance = (list(labels.values()).count(only) / len(labels)) ** len(groups)
        return f"filled in only for {only}, so it gives the label away" if chance < 0.001 else None
    # A value that one patient has predicts nothing.
    told = sum(max(counts.values()) for counts in classes.values() if counts.total() > 1)
    if len(groups) - told <= _LEAK_TOLERANCE * (len(groups) - max(sizes.values())):
        return f"gives the label away: it tells the class of {told:,} of {len(groups):,} patients"
    for name, size in sizes.items():
        errors = sum(
            min(counts[name], counts.total() - counts[name]) if counts.total() > 1 else counts[name]
            for counts in classes.values()
        )
        # Without the column, the best guess errs on the class or on all the others.
        baseline = min(size, len(groups) - size)
        if size >= _MIN_PATIENTS_TO_JUDGE and errors <= _LEAK_TOLERANCE * baseline:
            return f"gives the label away: it tells who is {name}"
    return None


def _runs(numbers: Mapping[str, float], labels: Mapping[str, str]) -> dict[str, int]:
    """Bands of the numbers, cut where the class changes once a band is too large to be chance."""
    bands, band, size = {}, 0, 0
    ordered = sorted(numbers, key=numbers.__getitem__)
    for before, patient in pairwise([ordered[0], *ordered]):
        changes = labels[patient] != labels[before] and numbers[patient] != numbers[before]
        if changes and size >= _MIN_PATIENTS_TO_JUDGE:
            band, size = band + 1, 0
        bands[patient] = band
        size += 1
    return bands


@dataclass(frozen=True)
class Verdict:
    """What became of a column: a field's name and proposal, or the reason to leave it out."""

    heading: str
    name: str = ""
    proposal: Proposal | None = None
    reason: str = ""

    def section(self) -> dict[str, Any]:
        assert self.proposal is not None
        is_own_name = heading_key(self.heading) == heading_key(self.name)
        return self.proposal.section | ({} if is_own_name else {"headings": [self.heading]})


def _values(records: Records, heading: str) -> dict[str, str]:
    columns = records.require(heading)
    usual = {value_key(v): v for v in spellings(cell for c in columns for cell in c.cells())}
    # Beside a plus, a dash is a value.
    known = {
        key: v for key, v in usual.items() if not is_missing(v) or (key == "-" and "+" in usual)
    }
    return records.merge(columns, lambda cell: known.get(value_key(cell)))


def find_classes(records: Records, heading: str) -> tuple[dict[str, str], list[str], list[str]]:
    """Each patient's class, the classes from the largest, and the labels that are no class."""
    labels = _values(records, heading)
    records.reading.problems.raise_if_any()
    counts = spellings(labels.values())
    classes = [
        label
        for label, count in counts.most_common()
        if count >= MIN_CLASS_SIZE and not _NO_CLASS.fullmatch(value_key(label))
    ]
    if len(classes) < 2 or len(counts) > MAX_CLASSES:
        raise MmsubError(
            f"{heading!r} holds {some(counts) or 'nothing'}. Choose a --label column with 2 to "
            f"{MAX_CLASSES} classes, of at least {MIN_CLASS_SIZE} patients each."
        )
    kept = {patient: label for patient, label in labels.items() if label in classes}
    return kept, classes, sorted(counts.keys() - set(classes))


def judge_columns(
    records: Records,
    labels: Mapping[str, str],
    label_heading: str,
    *,
    id_column: str | None,
    site_column: str | None,
    decimal: str | None,
) -> list[Verdict]:
    known = dict.fromkeys((*ID_HEADINGS, heading_key(id_column or "")), "an identifier")
    known |= dict.fromkeys(EVENT_HEADINGS, "the database's bookkeeping")
    known[heading_key(site_column or "")] = "the site"
    verdicts = []
    headings = {key: heading for heading in records.headings if (key := heading_key(heading))}
    for key, heading in tracked(headings.items(), "Going through the columns"):
        if reason := known.get(key) or reason_in_heading(heading, label_heading):
            verdicts.append(Verdict(heading, reason=reason))
        else:
            verdicts.append(_judge_values(records, heading, labels, decimal))
    return verdicts


def _judge_values(
    records: Records, heading: str, labels: Mapping[str, str], decimal: str | None
) -> Verdict:
    conflicts = records.reading.problems.found
    conflicts.clear()
    values = _values(records, heading)
    if conflicts:
        return Verdict(heading, reason=f"a patient has two values. {conflicts[0]}")
    delimiter = records.require(heading)[0].table.delimiter
    try:
        mark = decimal or decimal_mark(values.values(), delimiter=delimiter, where="its numbers")
    except MmsubError:
        return Verdict(
            heading, reason="its numbers could have decimals or thousands: add --decimal"
        )
    numbers = as_numbers(values, mark) or {}
    codes = codes_for_missing(numbers)
    coded = sorted({value for patient, value in values.items() if numbers.get(patient) in codes})
    values = {patient: value for patient, value in values.items() if value not in coded}
    labelled = {patient: value for patient, value in values.items() if patient in labels}
    if reason := reason_in_values(labelled, as_numbers(labelled, mark), labels):
        return Verdict(heading, reason=reason)
    if (proposal := propose(heading, values, as_numbers(values, mark))) is None:
        return Verdict(heading, reason="too few patients share its values")
    if coded:
        remarks = [f"the data file takes {some(coded)} as a code for missing", proposal.remark]
        proposal = Proposal(
            proposal.section,
            dict.fromkeys(coded) | proposal.codes,
            "; ".join(filter(None, remarks)),
        )
    name = re.sub(r"[\W_]+", "_", heading.casefold().replace("%", " percent")).strip("_")
    return Verdict(heading, name[:200], proposal)
