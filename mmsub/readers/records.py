"""Tables with a row for each patient or sample: whose row is whose, and merging repeats."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mmsub._util.errors import MmsubError, Problems
from mmsub.readers.headings import (
    EVENT_HEADINGS,
    FORM_HEADINGS,
    ID_HEADINGS,
    PATIENT_HEADINGS,
    SAMPLE_HEADINGS,
    SAMPLE_TYPE_HEADINGS,
    heading_words,
)
from mmsub.readers.reading import PatientIds, Reading
from mmsub.readers.sources import PickedRows, RecordsSource
from mmsub.readers.spelling import heading_key, is_missing, is_summary, some, value_key
from mmsub.readers.tables import Table, read_table

_PROBLEMS_PER_COLUMN = 8
_NOT_PRIMARY = re.compile(
    r"(?<!non)metasta|recurr|relapse|(?<!ab)normal(?!like|breastlike)|xenograft|cellline|organoid"
    r"|germline|buffy|saliva|plasma|adjacent|nontumo|benign|healthy|control"
    r"|^(?!primary).*blood|^(n|nat|met|pdx|pbmc)$"
)
_FIRST_EVENT = re.compile("baseline|diagnosis", re.IGNORECASE)
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
# What stands in the column of IDs in a row that describes the columns.
_DESCRIPTION = re.compile(
    r"\D*\b(id|identifier|number|barcode|code|name|string|text)\b\D*|CDE ID:.*|\{.ImportId.*",
    re.IGNORECASE,
)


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
        self.tables = open_tables(source, headings, reading.name)
        self.origin = " and ".join(table.origin for table in self.tables)
        self._patients = [
            _patients(table, id_column, source, reading)
            for table, id_column in zip(self.tables, id_columns(self.tables, source), strict=True)
        ]
        self.patients = sorted({p for rows in self._patients for p in rows if p is not None})
        self.headings = [heading for table in self.tables for heading in table.headings]

    def find(self, headings: Sequence[str], *, named_by_site: bool = False) -> list[Column]:
        """The only way to a column's cells. The policy holds unless the data file names it."""
        columns = []
        for table, patients in zip(self.tables, self._patients, strict=True):
            if found := table.find(headings):
                columns += [Column(table, index, patients) for index in found]
            else:
                questions = filter(None, map(table.ticked, headings))
                columns += [Column(question, 0, patients) for question in questions]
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
                            f"{other.table.where(other_row, other.index)}. {_choose(column, other)}"
                        )
        _report(problems, f"{self.origin}, column {columns[0].heading!r}", self.reading)
        return values


def _choose(one: Column, other: Column) -> str:
    if heading_key(one.heading) == heading_key(other.heading):
        return "Keep the right one."
    return "Keep the right one, or name one of the two as its `column` in the data file."


def open_tables(source: PickedRows, headings: Sequence[str], name: str) -> list[Table]:
    """The source's tables, with only the rows that it picks."""
    paths = source.path if isinstance(source.path, tuple) else [source.path]
    hints = [*headings, *source.rows]
    tables = [read_table(path, source, headings=hints, name=name) for path in paths]
    origin = " and ".join(table.origin for table in tables)
    for heading, values in source.rows.items():
        columns = [table.column(at) for table in tables for at in table.find([heading])]
        if not columns:
            raise MmsubError(no_column(origin, heading, [h for t in tables for h in t.headings]))
        found = {value_key(cell): cell for cells in columns for cell in dict.fromkeys(cells)}
        if not found.keys() & set(map(value_key, values)):
            raise MmsubError(
                f"{origin} has no row with {some(values)} under {heading!r}. Under `rows:` in the "
                f"data file, use any of {some(found.values(), 12)}."
            )
    return [_picked(table, source.rows) for table in tables]


def _picked(table: Table, wanted: Mapping[str, Sequence[str]]) -> Table:
    for heading, values in wanted.items():
        keys = set(map(value_key, values))
        for at in table.find([heading]):
            kept = [row for row, cell in enumerate(table.column(at)) if value_key(cell) in keys]
            rows, numbers = [table.rows[r] for r in kept], [table.row_numbers[r] for r in kept]
            table = replace(table, rows=rows, row_numbers=numbers)
    return table


def id_columns(tables: Sequence[Table], source: PickedRows) -> list[str | None]:
    """Of several tables, only some may need the source's `id_column`."""
    stated = [table for table in tables if table.find([source.id_column or ""])]
    return [source.id_column if table in stated or not stated else None for table in tables]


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
            "Fill it in. If it is no patient's, move its headings to the header and delete it."
        )
    if _ROUNDED_ID.fullmatch(name):
        raise MmsubError(f"{where}: a spreadsheet rounded the ID {name}. Export the IDs as text.")


def primary_rows(table: Table, headings: Sequence[str], source: PickedRows) -> list[bool | None]:
    """Whether the columns `headings` call each row a primary tumour. None if they say nothing.

    A row that the data file picks by such a column counts as one.
    """
    verdicts: list[bool | None] = [None] * len(table.rows)
    picked = table.find(list(source.rows))
    for at in table.find(headings):
        cells = table.column(at)
        says = {
            cell: at in picked or not _NOT_PRIMARY.search(value_key(cell))
            for cell in set(cells)
            if not is_missing(cell)
        }
        for row, cell in enumerate(cells):
            if cell in says and verdicts[row] is not False:
                verdicts[row] = says[cell]
    return verdicts


def is_annotation(table: Table, row: int, name: str) -> bool:
    """True for a row of notes, summaries or descriptions. `name` stands in its column of IDs."""
    cells = table.rows[row]
    # A lone cell is a footnote, unless it could be the ID of a patient without values.
    if cells[0].strip() and (" " in name or not name) and sum(bool(c.strip()) for c in cells) == 1:
        return True
    if is_summary(name or cells[0].strip()) or heading_key(name) in ID_HEADINGS:
        return True
    if any(cell.lstrip()[:1].isdigit() for cell in cells):
        return False
    if _DESCRIPTION.fullmatch(name.replace("_", " ")):
        return True
    if name and not all(word.isalpha() for word in name.split(" ")):
        return False
    filled = [(cell, own) for cell, own in zip(cells, table.headings, strict=True) if cell.strip()]
    # A description repeats a word of its heading.
    echoes = [
        cell.strip() for cell, own in filled if {*heading_words(cell)} & {*heading_words(own)}
    ]
    return (not name or name in echoes) and 2 * len(echoes) >= len(filled)


def _id_column(table: Table, stated: str | None, ids: PatientIds) -> int:
    """Without a usual heading, it is the one column that holds the other tables' IDs."""
    if stated is None and ids.register.named and not table.find(ID_HEADINGS):
        matching = []
        for at in range(len(table.headings)):
            # Numbers further right, such as ages, can match by chance.
            names = {name for name in table.column(at) if not (at and name.isdecimal())} - {""}
            if 2 * sum(map(ids.is_known, names)) > max(1, len(names)):
                matching.append(at)
        if len(matching) == 1:
            return matching[0]
    return find_id_column(table.origin, table.headings, stated)


def _patients(
    table: Table, id_column: str | None, source: PickedRows, reading: Reading
) -> list[str | None]:
    column = _id_column(table, id_column, reading.ids)
    names = table.column(column)
    sample_column = next(iter(table.find(SAMPLE_HEADINGS)), None)
    samples = names if sample_column is None else table.column(sample_column)
    # Beside a column of samples, the IDs are patients' unless the data file has rules for them.
    is_sample = table.keys[column] not in PATIENT_HEADINGS and (
        sample_column in (None, column) or reading.ids.has_rules
    )
    primary = primary_rows(table, (*SAMPLE_TYPE_HEADINGS, *EVENT_HEADINGS, *FORM_HEADINGS), source)
    patients: list[str | None] = []
    bad_ids = Problems()
    for row, name in enumerate(names):
        patient = None
        if is_annotation(table, row, name):
            reading.count("rows of notes, descriptions or summaries, skipped")
        elif primary[row] is False or (
            samples is not names and reading.ids.is_left_out(samples[row])
        ):
            reading.left_out.add(samples[row])
        else:
            with bad_ids.caught():
                check_id(name, table.where(row, column))
                patient = reading.patient_of(name, is_sample=is_sample)
        patients.append(patient if reading.wants(patient) else None)
    _report(bad_ids.found, f"{table.origin}, column {table.headings[column]!r}", reading)
    _check_events(table, patients, source)
    _check_last_rows(table, column, patients)
    return patients


def _check_last_rows(table: Table, column: int, patients: Sequence[str | None]) -> None:
    """Summaries in any language end a table, with a word for an ID and nothing but numbers."""
    names = table.column(column)
    rows = [row for row, patient in enumerate(patients) if patient]
    words = [row for row in rows if not any(map(str.isdigit, names[row]))]
    if not words or words != rows[-len(words) :] or len(rows) - len(words) < 2:
        return
    cells = [c for row in words for at, c in enumerate(table.rows[row]) if at != column and c]
    if cells and all(cell.strip()[:1].isdigit() for cell in cells):
        raise MmsubError(
            f"{table.where(words[0], column)}: {some(names[row] for row in words)} look like "
            "summaries. Delete those rows, or list them under patient_ids.ignore. If they are "
            "patients, move them above the others."
        )


def _check_events(table: Table, patients: Sequence[str | None], source: PickedRows) -> None:
    """What a later visit records may be unknown at diagnosis, so none is merged unasked."""
    for at in set(table.find(EVENT_HEADINGS)) - set(table.find(list(source.rows))):
        pairs = zip(patients, table.column(at), strict=True)
        visits = dict.fromkeys(pair for pair in pairs if pair[0] and not is_missing(pair[1]))
        if len(visits) > len({patient for patient, _ in visits}):
            heading, events = table.headings[at], dict.fromkeys(event for _, event in visits)
            event = next(filter(_FIRST_EVENT.search, events), "EVENT")
            raise MmsubError(
                f"{table.origin} has several events for a patient under {heading!r}: "
                f"{some(events, 12)}. Pick those that describe the diagnosis: add "
                f"`rows: {{{heading!r}: [{event!r}]}}` beside the path in the data file, or "
                f"--rows {f'{heading}={event}'!r} to `mmsub init`."
            )


def _report(problems: Sequence[str], column: str, reading: Reading) -> None:
    for problem in problems[:_PROBLEMS_PER_COLUMN]:
        reading.problems.add(problem)
    if (others := len(problems) - _PROBLEMS_PER_COLUMN) > 0:
        reading.problems.add(f"{column}: {others:,} more like these.")
