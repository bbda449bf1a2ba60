"""Subgroups and follow-up: columns that describe patients in a report.

They are read apart from the `Cohort`, so no model and no question can reach them.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from mmsub._util.errors import MmsubError, Problems
from mmsub.data.data_file import DataFile, FollowUp, PatientColumns, Subgroups
from mmsub.data.loading import read_patient_ids
from mmsub.readers.reading import PatientIds, Reading
from mmsub.readers.records import Column, Records, no_column
from mmsub.readers.sources import RecordsSource
from mmsub.readers.spelling import clean, decimal_mark, is_missing, parse_number, value_key

MAX_GROUPS = 50
NOT_RECORDED = "(not recorded)"
_EVENTS = {
    **dict.fromkeys(("1", "yes", "dead", "died", "deceased", "recurred/progressed"), True),
    **dict.fromkeys(("0", "no", "alive", "living", "censored", "diseasefree"), False),
}


@dataclass(frozen=True)
class Grouping:
    """The groups in the order of a table, and the group of each patient who has one."""

    groups: Sequence[str]
    group_of: Mapping[str, str]


@dataclass(frozen=True)
class Characteristics:
    """`times` and `events` are by patient, and `time_name` is None without follow-up."""

    hospitals: Grouping | None = None
    subgroups: Mapping[str, Grouping] = field(default_factory=dict)
    time_name: str | None = None
    times: Mapping[str, float] = field(default_factory=dict)
    events: Mapping[str, bool] = field(default_factory=dict)


def read_characteristics(
    data: DataFile, patients: Sequence[str], ids: PatientIds | None = None
) -> Characteristics:
    """Of `patients`. Raises every problem at once. Known `ids` save a pass over the tables."""
    problems = Problems()
    reading = Reading("subgroups", ids or read_patient_ids(data), set(patients), False, problems)
    hospitals, subgroups = None, {}
    if data.labels and (heading := data.labels.site_column):
        with problems.caught():
            hospitals = _categories(_Tables([data.labels], reading, [heading]), heading)
    if data.subgroups:
        with problems.caught():
            subgroups = _subgroups(data.subgroups, _sources(data.subgroups, data), reading)
    found = Characteristics(hospitals, subgroups)
    if source := data.follow_up:
        with problems.caught():
            tables = _Tables(_sources(source, data), reading, [source.time, source.event])
            times, events = _numbers(tables, source.time), _events(tables, source)
            found = Characteristics(hospitals, subgroups, source.time, times, events)
    problems.raise_if_any()
    return found


def _sources(source: PatientColumns, data: DataFile) -> list[RecordsSource]:
    candidates = [source] if source.path else [data.labels, *data.modalities.values()]
    return [candidate for candidate in candidates if isinstance(candidate, RecordsSource)]


class _Tables:
    """Finds a heading in the first source that has it, and reads no more sources than that."""

    def __init__(
        self, sources: Sequence[RecordsSource], reading: Reading, headings: Sequence[str]
    ) -> None:
        self._sources, self._reading, self._headings = sources, reading, headings
        self._read: list[Records] = []

    def find(self, heading: str) -> tuple[RecordsSource, Records, list[Column]]:
        for number, source in enumerate(self._sources):
            if number == len(self._read):
                own = [getattr(source, "column", "")]
                self._read.append(
                    Records(source, self._reading, [*self._headings, *filter(None, own)])
                )
            if columns := self._read[number].find([heading]):
                return source, self._read[number], columns
        origin = " or ".join(records.origin for records in self._read) or "The data file"
        headings = [own for records in self._read for own in records.headings]
        raise MmsubError(f"{no_column(origin, heading, headings)} Or give its table as `path`.")


def _subgroups(
    section: Subgroups, sources: Sequence[RecordsSource], reading: Reading
) -> dict[str, Grouping]:
    headings = list(dict.fromkeys([*section.columns, *section.cuts]))
    tables, found = _Tables(sources, reading, headings), {}
    for heading in headings:
        with reading.problems.caught():
            if heading in section.cuts:
                found[heading] = _bands(
                    _numbers(tables, heading), sorted(set(section.cuts[heading]))
                )
            else:
                found[heading] = _categories(tables, heading)
            if (count := len(found[heading].groups)) > MAX_GROUPS:
                raise MmsubError(
                    f"subgroups: {heading!r} has {count:,} groups, and the limit is {MAX_GROUPS}. "
                    f"If it holds numbers, add `cuts: {{{heading!r}: [50, 70]}}`, with your own "
                    "bounds. Otherwise merge its groups, or remove it."
                )
    return found


def _categories(tables: _Tables, heading: str) -> Grouping:
    _, records, columns = tables.find(heading)
    # Of a group's spellings the first in order names it, whatever the order of the rows.
    cells = sorted({cell for column in columns for cell in column.cells()}, reverse=True)
    spelling = {value_key(cell): clean(cell) for cell in cells}
    found = records.merge(
        columns, lambda cell: None if is_missing(cell) else spelling[value_key(cell)]
    )
    return Grouping(sorted(set(found.values())), found)


def _bands(values: Mapping[str, float], cuts: Sequence[float]) -> Grouping:
    inner = (f"{low:g} to under {high:g}" for low, high in pairwise(cuts))
    names = [f"under {cuts[0]:g}", *inner, f"{cuts[-1]:g} and over"]
    return Grouping(names, {p: names[bisect_right(cuts, value)] for p, value in values.items()})


def _numbers(tables: _Tables, heading: str) -> dict[str, float]:
    source, records, columns = tables.find(heading)
    cells = (clean(cell) for column in columns for cell in column.cells())
    where = f"{records.origin}, column {heading!r}"
    mark = source.decimal or decimal_mark(cells, delimiter=columns[0].table.delimiter, where=where)

    def parse(cell: str) -> float | None:
        if (number := parse_number(cell, mark)) is None and not is_missing(cell):
            raise ValueError(f"{cell!r} is not a number. Correct it, or leave the cell empty.")
        return number

    return records.merge(columns, parse)


def _events(tables: _Tables, source: FollowUp) -> dict[str, bool]:
    _, records, columns = tables.find(source.event)
    own = {value_key(code): meant for code, meant in source.values.items()}

    def parse(cell: str) -> bool | None:
        if value_key(cell) in own or is_missing(cell):
            return own.get(value_key(cell))
        # cBioPortal writes the code before the word, as in 1:DECEASED.
        if (key := value_key(cell.partition(":")[0])) in _EVENTS:
            return _EVENTS[key]
        raise ValueError(
            f"{cell!r} could be an event or not. Map each value under `follow_up:` in the data "
            f"file, as `values: {{{cell!r}: true}}`, with false where there was no event."
        )

    return records.merge(columns, parse)
