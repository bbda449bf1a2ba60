"""Reasons to keep a column out of a study, from its heading or its values."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise

from mmsub.readers.headings import OUTCOME_WORDS, heading_words
from mmsub.readers.spelling import (
    heading_key,
    value_key,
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
