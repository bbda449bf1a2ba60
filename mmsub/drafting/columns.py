"""Going through a user's columns: the classes, and a verdict on every other column."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub._util.progress import tracked
from mmsub.drafting.exclusions import reason_in_heading, reason_in_values
from mmsub.drafting.fields import Proposal, as_numbers, codes_for_missing, propose, spellings
from mmsub.readers.headings import EVENT_HEADINGS, ID_HEADINGS
from mmsub.readers.records import Records
from mmsub.readers.spelling import (
    decimal_mark,
    heading_key,
    is_missing,
    some,
    value_key,
)
from mmsub.study.schema import MAX_CLASSES

_NO_CLASS = re.compile(
    r"nc|n/c|(un|not|non)(classif|assign|determin|evalua|call)\w*|indeterminate|inconclusive"
    r"|equivocal|ambiguous|(qc)?fail(ed)?|invalid|insufficient\w*|no(call|result)"
)
MIN_CLASS_SIZE = 5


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
