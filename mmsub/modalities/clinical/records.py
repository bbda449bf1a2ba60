"""Finding the study's fields among a site's columns, and reading each patient's record."""

import difflib
from collections.abc import Mapping, Sequence

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.modalities.clinical.fields import (
    UNITS,
    Between,
    ClinicalField,
    ClinicalSource,
    Contradiction,
    SiteField,
)
from mmsub.modalities.clinical.offers import Offer, find_offers
from mmsub.modalities.clinical.values import ValueReader, as_yaml, is_code_for_missing
from mmsub.readers.headings import ID_HEADINGS, heading_words
from mmsub.readers.reading import Reading
from mmsub.readers.records import Column, Records
from mmsub.readers.spelling import heading_key, outside, some
from mmsub.readers.tables import question_of
from mmsub.settings import unknown_name


def read_records(
    fields: Mapping[str, ClinicalField],
    contradictions: Sequence[Contradiction],
    source: ClinicalSource,
    reading: Reading,
) -> dict[str, dict[str, str | float]]:
    """Each wanted patient's values, by field. A missing value is absent."""
    # One data file can serve several studies, so a field that is not recorded need not be this
    # study's, unless it looks like a slip for one that is.
    slips = [
        name for name in source.not_recorded if difflib.get_close_matches(name, fields, 1, 0.8)
    ]
    for name in (*source.fields, *slips):
        if name not in fields:
            reading.problems.add(
                f"modalities.{reading.name} in the data file: "
                + unknown_name("field", name, list(fields))
            )
    sites = {name: source.fields.get(name, SiteField()) for name in fields}
    headings = {
        name: _headings(name, field, sites[name])
        for name, field in fields.items()
        if name not in source.not_recorded
    }
    tables = Records(source, reading, [h for known in headings.values() for h in known])
    records: dict[str, dict[str, str | float]] = {patient: {} for patient in tables.patients}
    absent: dict[str, list[str]] = {}
    found: dict[str, list[Column]] = {}
    for name, known in headings.items():
        with reading.problems.caught():
            if sites[name].column:
                columns = tables.require(known[0], named_by_site=True)
            else:
                columns = tables.find(known)
            if not columns:
                absent[name] = known
                continue
            found[name] = columns
            read_value = ValueReader(name, fields[name], sites[name], columns, source.decimal)
            values = tables.merge(columns, read_value)
            for patient, value in values.items():
                records[patient][name] = value
            reading.count(f"patients without {name}", len(records) - len(values))
    for rule in contradictions:
        with reading.problems.caught():
            _check_contradictions(rule, fields, records, found)
    if absent:
        used = [column.heading for columns in found.values() for column in columns]
        unused = outside(map(question_of, tables.headings), used)
        if reading.fields is not None:
            unused = outside(unused, outside(unused, reading.fields))
        unused = list(dict.fromkeys(unused))
        offers = find_offers(fields, unused, tables)
        if not found and not offers.keys() & absent.keys():
            raise MmsubError(
                f"{tables.origin} has none of the study's fields ({some(fields, 20)}). Its "
                f"headings are {some(tables.headings, 12)}. Map them in the data file, as "
                f"`fields: {{{next(iter(fields))}: {{column: HEADING}}}}`."
            )
        _report_absent(absent, offers, unused, source, tables.origin, reading)
    return records


def _headings(name: str, field: ClinicalField, site: SiteField) -> list[str]:
    return [site.column] if site.column else field.known_headings(name, site.unit or field.unit)


def _report_absent(
    absent: Mapping[str, Sequence[str]],
    offers: Mapping[str, Sequence[Offer]],
    unused: Sequence[str],
    source: ClinicalSource,
    origin: str,
    reading: Reading,
) -> None:
    """A new patient's table may lack fields, but an unknown heading must not pass for that."""
    under = f"under modalities.{reading.name} in the data file"
    lacking = [name for name in absent if name not in offers]
    for name in (name for name in absent if name in offers):
        offer, *others = offers[name]
        slips = ", ".join(f"{as_yaml(cell)}: {as_yaml(to)}" for cell, to in offer.values.items())
        mapping = f"column: {offer.heading!r}" + (f", values: {{{slips}}}" if slips else "")
        also = f" It also has {some(other.heading for other in others)}." if others else ""
        reading.problems.add(
            f"{origin} has no column for {name}, but has {offer.heading!r}. If that is it, add "
            f"`fields: {{{name}: {{{mapping}}}}}` {under}{_with_unit(offer.heading)}. If not, add "
            f"{name} to `not_recorded` there.{also}"
        )
    if lacking and reading.for_training:
        expected = ", ".join(f"{name} ({absent[name][0]!r})" for name in lacking)
        reading.problems.add(
            f"{origin} has no column for {expected}. Name a column {under}, as "
            f"`fields: {{{lacking[0]}: {{column: HEADING}}}}`. If your site does not record them, "
            f"add there: `not_recorded: [{', '.join([*source.not_recorded, *lacking])}]`"
        )
    elif lacking:
        own_columns = ("", *ID_HEADINGS, heading_key(source.id_column or ""))
        ignored = [heading for heading in unused if heading_key(heading) not in own_columns]
        log.warning(
            "%s has no column for %s. Predicting from the other fields.%s",
            origin,
            ", ".join(lacking),
            f" Not used: {some(ignored, 8)}." if ignored else "",
        )


def _with_unit(heading: str) -> str:
    units = [word for word in heading_words(heading) if any(word in sizes for sizes in UNITS)]
    return f", with `unit: {units[-1]}` beside `column`" if units and units[-1] != "in" else ""


def _check_contradictions(
    rule: Contradiction,
    fields: Mapping[str, ClinicalField],
    records: Mapping[str, Mapping[str, str | float]],
    columns: Mapping[str, Sequence[Column]],
) -> None:
    def holds(value: str | float | None, values: Between | Sequence[str]) -> bool:
        if isinstance(values, Between):
            return isinstance(value, int | float) and values.holds(value)
        return value in values

    patients = {
        patient: record
        for patient, record in records.items()
        if all(holds(record.get(name), values) for name, values in rule.items())
    }
    if not patients:
        return
    name = next((name for name in rule if not fields[name].categories), next(iter(rule)))
    column, *_ = (own for own in columns[name] if any(p in patients for p in own.patients))
    rows = [row for row, patient in enumerate(column.patients) if patient in patients]
    record = patients[column.patients[rows[0]] or ""]
    values = " and ".join(f"{own} {_shown(record[own], fields[own])}" for own in rule)
    numbers = {n for r in patients.values() if isinstance(n := r[name], int | float)}
    remedy = "Correct the one that is wrong, or leave it empty."
    if code := next(filter(is_code_for_missing, sorted(numbers)), None):
        remedy += (
            f" If {code:g} means unknown, empty those cells, or map it to null for every patient: "
            f"`fields: {{{name}: {{values: {{{code:g}: null}}}}}}` in the data file."
        )
    elif fields[name].unit == "%" and numbers and 0 < min(numbers) <= max(numbers) < 1:
        remedy = "The column mixes fractions and percentages. Write them all as percentages."
    places = some((column.table.row_numbers[row] for row in rows), 10).replace("'", "")
    raise MmsubError(
        f"{column.table.origin}, row{'s' * (len(rows) > 1)} {places}, column {column.heading!r}: "
        f"{values} contradict each other. {remedy}"
    )


def _shown(value: str | float, field: ClinicalField) -> str:
    if isinstance(value, str):
        return value
    return f"{value:g}%" if field.unit == "%" else f"{value:g} {field.unit or ''}".strip()
