"""Tables with a row for each patient or sample: whose row is whose, and merging repeats."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mmsub._util.errors import MmsubError, Problems
from mmsub.readers.reading import PatientIds, Reading
from mmsub.readers.sources import PatientIdRules, RecordsSource
from mmsub.readers.spelling import heading_key, is_missing, is_summary, some, value_key
from mmsub.readers.tables import ID_HEADINGS, PATIENT_HEADINGS, SAMPLE_HEADINGS, Table, read_table

_PROBLEMS_PER_COLUMN = 8
_NOT_PRIMARY = re.compile("(?<!non)metasta|recurr|relapse|normal|xenograft|cellline|organoid")
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    """One column of a table, and each row's patient: None for a row that is not wanted."""

    table: Table
    index: int
    patients: Sequence[str | None]

    @property
    def heading(self) -> str:
        return self.table.headings[self.index]

    def cells(self) -> list[str]:
        return self.table.column(self.index)


class Records:
    """The tables of one source, joined by patient."""

    def __init__(self, source: RecordsSource, reading: Reading, headings: Sequence[str]) -> None:
        self.reading = reading
        self.tables = [
            read_table(path, source, headings=headings, name=reading.name) for path in source.path
        ]
        self.origin = " and ".join(table.origin for table in self.tables)
        # Of several tables, only some may need `id_column`.
        stated = [table for table in self.tables if table.find([source.id_column or ""])]
        self._patients = [
            _patients(table, source.id_column if table in stated or not stated else None, reading)
            for table in self.tables
        ]
        self.patients = sorted({p for rows in self._patients for p in rows if p is not None})
        self.headings = [heading for table in self.tables for heading in table.headings]

    def find(self, headings: Sequence[str], *, named_by_site: bool = False) -> list[Column]:
        """The only way to a column's cells. The policy holds unless the data file names it."""
        columns = [
            Column(table, index, patients)
            for table, patients in zip(self.tables, self._patients, strict=True)
            for index in table.find(headings)
        ]
        if not named_by_site:
            self.reading.check_allowed((column.heading for column in columns), self.origin)
        return columns

    def require(self, heading: str, *, named_by_site: bool = False) -> list[Column]:
        if columns := self.find([heading], named_by_site=named_by_site):
            return columns
        raise MmsubError(no_column(self.origin, heading, self.headings))

    def merge[ValueT](
        self, columns: Sequence[Column], parse: Callable[[str], ValueT | None]
    ) -> dict[str, ValueT]:
        """Each patient's value. `parse` gives None if it is missing, or raises a `ValueError`."""
        values: dict[str, ValueT] = {}
        first: dict[str, tuple[Column, int]] = {}
        problems: list[str] = []
        for column in columns:
            cells = column.cells()
            rows_of: dict[str, list[tuple[int, str]]] = {}
            for row, patient in enumerate(column.patients):
                if patient is not None:
                    rows_of.setdefault(cells[row], []).append((row, patient))
            for cell, rows in rows_of.items():
                try:
                    value = parse(cell)
                except ValueError as error:
                    more = f" (and {len(rows) - 1:,} more rows)" if len(rows) > 1 else ""
                    where = column.table.where(rows[0][0], column.index)
                    problems.append(f"{where}{more}: {error}")
                    continue
                if value is None:
                    continue
                for row, patient in rows:
                    other, other_row = first.setdefault(patient, (column, row))
                    if values.setdefault(patient, value) != value:
                        problems.append(
                            f"{column.table.where(row, column.index)}: patient {patient} has "
                            f"{cell!r}, but {other.table.rows[other_row][other.index]!r} in "
                            f"{other.table.where(other_row, other.index)}. Keep the right one."
                        )
        _report(problems, f"{self.origin}, column {columns[0].heading!r}", self.reading)
        return values


def no_column(origin: str, heading: str, headings: Sequence[str]) -> str:
    by_key = {heading_key(own): own for own in headings}
    nearest = difflib.get_close_matches(heading_key(heading), by_key, n=1)
    remedy = (
        f"Did you mean {by_key[nearest[0]]!r}?" if nearest else f"Use one of {some(headings, 12)}."
    )
    return f"{origin} has no column {heading!r}. {remedy}"


def find_id_column(
    origin: str, headings: Sequence[str], stated: str | None, known: Sequence[str] = ID_HEADINGS
) -> int:
    keys = [heading_key(heading) for heading in headings]
    for key in known if stated is None else [heading_key(stated)]:
        if key in keys:
            return keys.index(key)
    if stated is not None:
        raise MmsubError(no_column(origin, stated, headings))
    if not keys[0]:
        return 0
    raise MmsubError(
        f"{origin} has no column that is plainly the patient's ID. Add `id_column:` beside its "
        f"path in the data file, with one of {some(headings, 12)}."
    )


def check_id(name: str, where: str) -> None:
    if is_missing(name):
        raise MmsubError(
            f"{where} has values but no ID. "
            "Fill it in, or delete it if it is no patient's, such as units."
        )
    if _ROUNDED_ID.fullmatch(name):
        raise MmsubError(f"{where}: a spreadsheet rounded the ID {name}. Export the IDs as text.")


def _primary_rows(table: Table) -> list[bool]:
    kinds = [table.column(column) for column in table.find(["sample type"])]
    return [
        not any(_NOT_PRIMARY.search(value_key(cells[row])) for cells in kinds)
        for row in range(len(table.rows))
    ]


def _patients(table: Table, id_column: str | None, reading: Reading) -> list[str | None]:
    column = find_id_column(table.origin, table.headings, id_column)
    names = table.column(column)
    samples = table.column(next(iter(table.find(SAMPLE_HEADINGS)), column))
    is_sample = table.keys[column] not in PATIENT_HEADINGS
    patients: list[str | None] = []
    bad_ids = Problems()
    for row, is_primary in enumerate(_primary_rows(table)):
        patient = None
        # A lone cell is a footnote, unless it could be the ID of a patient without values.
        is_lone = sum(bool(cell.strip()) for cell in table.rows[row]) == 1
        is_note = is_lone and (" " in names[row] or not names[row]) and table.rows[row][0].strip()
        if is_note or is_summary(names[row]):
            reading.count("rows of notes or totals, skipped")
        elif is_primary and reading.ids.patient_of(samples[row]) is not None:
            with bad_ids.caught():
                check_id(names[row], table.where(row, column))
                patient = reading.patient_of(names[row], is_sample=is_sample)
        else:
            reading.left_out.add(samples[row])
        patients.append(patient if reading.wants(patient) else None)
    _report(bad_ids.found, f"{table.origin}, column {table.headings[column]!r}", reading)
    return patients


def _report(problems: Sequence[str], column: str, reading: Reading) -> None:
    for problem in problems[:_PROBLEMS_PER_COLUMN]:
        reading.problems.add(problem)
    if (others := len(problems) - _PROBLEMS_PER_COLUMN) > 0:
        reading.problems.add(f"{column}: {others:,} more like these.")


def read_patient_ids(rules: PatientIdRules) -> PatientIds:
    samples: dict[str, str | None] = {}
    if source := rules.table:
        stated = [source.sample_column] if source.sample_column else []
        table = read_table(source.path, source, headings=stated, name="patient_ids")
        column = find_id_column(table.origin, table.headings, source.id_column, PATIENT_HEADINGS)
        sample_columns = table.find(stated or SAMPLE_HEADINGS)
        if not sample_columns:
            cause = no_column(table.origin, source.sample_column or "sample_id", table.headings)
            raise MmsubError(f"{cause} Name it as patient_ids.table.sample_column.")
        patients, primary = table.column(column), _primary_rows(table)
        for sample_column in sample_columns:
            for row, sample in enumerate(table.column(sample_column)):
                if is_missing(sample):
                    continue
                check_id(patients[row], table.where(row, column))
                patient = patients[row] if primary[row] else None
                if str(samples.setdefault(sample.upper(), patient)).upper() != str(patient).upper():
                    raise MmsubError(
                        f"{table.where(row, sample_column)}: {sample!r} is listed twice, "
                        "differently. Keep the right row."
                    )
    return PatientIds(samples, pattern=rules.pattern, ignore=rules.ignore)
