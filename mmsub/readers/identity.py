"""Who is who, from all of a data file's tables together: before reading them, and after."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations

from mmsub._util.errors import MmsubError
from mmsub.readers.headings import PATIENT_HEADINGS, SAMPLE_HEADINGS, SAMPLE_TYPE_HEADINGS
from mmsub.readers.reading import PatientIds, Reading, Register, sample_key, spell_id
from mmsub.readers.records import (
    check_id,
    find_id_column,
    id_columns,
    is_annotation,
    no_column,
    open_tables,
    primary_rows,
)
from mmsub.readers.sources import PatientIdRules, PickedRows, SampleTable
from mmsub.readers.spelling import is_missing, some
from mmsub.readers.tables import Table

_LETTERS_OR_NUMBER = re.compile(r"[^\W\d_]|\d+")
_SUFFIX_START = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=\d)(?=[A-Z])")
_PREFIX = re.compile(r"[A-Z]+[\W_]?(?=\d)")
# TCGA has patients who end in 4N and 4T. Its barcodes mark normals in their own way.
_LIKE_A_NORMAL = re.compile(r"(?!TCGA-)(.*\d)([\W_]?)N(\d?)")


def identify(rules: PatientIdRules, sources: Sequence[PickedRows]) -> PatientIds:
    """Whose each sample is and which are no primary tumours, by `rules` and by every table."""
    register, samples = Register(), {}
    if rules.table:
        stated = [rules.table.sample_column] if rules.table.sample_column else []
        (table,) = open_tables(rules.table, stated, "patient_ids")
        samples = _read_samples(table, rules.table, register)
    ids = PatientIds(samples, pattern=rules.pattern, ignore=rules.ignore)
    ids.register = register
    for source in sources:
        with suppress(MmsubError):  # the source's own reading reports it
            tables = open_tables(source, [], "")
            for table, id_column in zip(tables, id_columns(tables, source), strict=True):
                with suppress(MmsubError):
                    column = find_id_column(table.origin, table.headings, id_column)
                    _enter(table, column, table.find(SAMPLE_HEADINGS), source, register)
    return ids


def _read_samples(table: Table, source: SampleTable, register: Register) -> dict[str, str | None]:
    column = find_id_column(table.origin, table.headings, source.id_column, PATIENT_HEADINGS)
    sample_columns = table.find([source.sample_column] if source.sample_column else SAMPLE_HEADINGS)
    if not sample_columns:
        cause = no_column(table.origin, source.sample_column or "sample_id", table.headings)
        raise MmsubError(f"{cause} Name it as patient_ids.table.sample_column.")
    _enter(table, column, sample_columns, source, register)
    samples: dict[str, str | None] = {}
    patients, primary = table.column(column), primary_rows(table, SAMPLE_TYPE_HEADINGS, source)
    for sample_column in sample_columns:
        for row, sample in enumerate(table.column(sample_column)):
            if is_missing(sample) or is_annotation(table, row, patients[row]):
                continue
            check_id(patients[row], table.where(row, column))
            patient = None if primary[row] is False else patients[row]
            if str(samples.setdefault(sample.upper(), patient)).upper() != str(patient).upper():
                raise MmsubError(
                    f"{table.where(row, sample_column)}: {sample!r} is listed twice, "
                    "differently. Keep the right row."
                )
    return samples


def _enter(
    table: Table, column: int, sample_columns: list[int], source: PickedRows, register: Register
) -> None:
    names, primary = table.column(column), primary_rows(table, SAMPLE_TYPE_HEADINGS, source)
    rows = [
        row
        for row, name in enumerate(names)
        if not is_missing(name) and not is_annotation(table, row, name)
    ]
    named = {spell_id(names[row]) for row in rows}
    register.named |= named
    has_patients = table.keys[column] in PATIENT_HEADINGS or (
        bool(sample_columns) and column not in sample_columns
    )
    if has_patients:
        register.patients |= named
        with_primary = {spell_id(names[row]) for row in rows if primary[row] is not False}
        register.without_primary |= named - with_primary
        # A table of recurrences or normals alone says nothing of the primaries.
        if not with_primary:
            register.in_doubt |= dict.fromkeys(named, table.origin)
    says: dict[str, bool] = {}
    for at in sample_columns if has_patients else {column, *sample_columns}:
        cells = table.column(at)
        for row in (row for row in rows if not is_missing(cells[row])):
            sample = sample_key(cells[row])
            if has_patients:
                owners = register.owners.setdefault(sample, set())
                if spell_id(names[row]) not in map(spell_id, owners):
                    owners.add(names[row])
                register.listed_in.setdefault(sample, table.origin)
            # One name for a tumour and its normal is the patient's, and stands for the tumour.
            if primary[row] is not None:
                says[sample] = says.get(sample, False) or bool(primary[row])
    for sample, is_primary in says.items():
        register.is_primary[sample] = is_primary and register.is_primary.get(sample, True)


def mismatches(labels: Reading, modalities: Sequence[Reading]) -> Iterator[str]:
    """Signs that one patient goes by two IDs, or that the files are of different patients."""
    readings = [reading for reading in (labels, *modalities) if reading.seen]
    found = [problem for pair in combinations(readings, 2) for problem in _near_misses(*pair)]
    for reading in readings:
        found += _normals(reading) or _extensions(reading, readings)
    yield from found
    if found or not readings:
        return
    # Training needs each modality's patients to have labels. Otherwise any chain of files will do.
    first, *others = readings
    reached = set(first.seen)
    for _ in others if first is not labels or not labels.for_training else ():
        reached.update(*(other.seen for other in others if not reached.isdisjoint(other.seen)))
    for other in (other for other in others if reached.isdisjoint(other.seen)):
        yield (
            f"No ID in {other.name} ({some(sorted(other.seen), 3)}) matches one in {first.name} "
            f"({some(sorted(first.seen), 3)}), so they share no patient. If one names samples, add "
            "`patient_ids:` to the data file, with a pattern or a table that leads from samples to "
            "patients. If a table has another column of IDs, name it as `id_column`. If they are "
            "other patients, give them a data file of their own."
        )


def _near_misses(one: Reading, other: Reading) -> Iterator[str]:
    loose = {_loosely(p): p for p in sorted(other.seen - one.seen)}
    near = [(p, loose[key]) for p in sorted(one.seen - other.seen) if (key := _loosely(p)) in loose]
    if near:
        yield (
            f"{one.name} has the ID {near[0][0]!r} and {other.name} has {near[0][1]!r}: "
            f"{len(near):,} such pairs differ only in leading zeros or punctuation, which "
            "spreadsheets change. Spell them alike, or map them with patient_ids.table."
        )


def _loosely(patient: str) -> tuple[str, ...]:
    return tuple(part.lstrip("0") for part in _LETTERS_OR_NUMBER.findall(patient))


def _normals(reading: Reading) -> list[str]:
    normals = [
        name
        for name in sorted(reading.seen - reading.ids.register.patients)
        if (parts := _LIKE_A_NORMAL.fullmatch(name))
        and not reading.seen.isdisjoint((parts[1], f"{parts[1]}{parts[2]}T{parts[3]}"))
    ]
    # Where IDs end in any letter, an N means nothing.
    lettered = sum(name[-1].isalpha() and name[-1] not in "NT" for name in reading.seen)
    if not normals or reading.for_training or lettered >= len(normals):
        return []
    return [
        f"{reading.name} has {some(normals)}, which look like the normals of other samples in it. "
        "List normals under patient_ids.ignore in the data file. If they are patients, give a "
        "table that lists them under the heading `patient_id`, as patient_ids.table."
    ]


def _extensions(reading: Reading, readings: Sequence[Reading]) -> list[str]:
    """IDs that are another file's with something added, as P1-T is to P1, or X101 to 101."""
    elsewhere = {p: other.name for other in readings if other is not reading for p in other.seen}
    shares = not reading.seen.isdisjoint(elsewhere)
    found: dict[str, tuple[str, str, str]] = {}
    for name in sorted(reading.seen - elsewhere.keys()):
        if shares and name in reading.ids.register.patients:
            continue
        splits = [
            ("", name[: at.start()], name[at.start() :]) for at in _SUFFIX_START.finditer(name)
        ]
        if (prefix := _PREFIX.match(name)) and (prefix[0] == "X" or not shares):
            splits.append((prefix[0], name[prefix.end() :], ""))
        for split in splits:
            # A spare sample has no label, so it does no harm to a training.
            if split[1] in elsewhere and not (reading.for_training and split[1] in reading.seen):
                found[name] = split
    if not found:
        return []
    # Of several endings, that of the tumours must be the one to suggest.
    affixes = Counter((before, _any_number(after)) for before, _, after in found.values())
    before, after = max(affixes, key=lambda pair: ("T" in pair[1], affixes[pair]))
    name = next(n for n, (b, _, a) in found.items() if (b, _any_number(a)) == (before, after))
    patient, other = found[name][1], elsewhere[found[name][1]]
    remedy = f"add `patient_ids: {{pattern: '^{re.escape(before)}(.+){after}$'}}` to the data file"
    if name in reading.ids.register.patients:
        remedy = f"head that column `sample_id`, and {remedy}"
    return [
        ("" if shares else f"No ID is shared by {reading.name} and {other}. ")
        + f"{len(found):,} of the IDs in {reading.name} extend those in {other}, as {name!r} "
        f"extends {patient!r}{': R puts an X before a digit' if before == 'X' else ''}. If that "
        f"is the patient's primary tumour, {remedy}. List other samples under patient_ids.ignore."
    ]


def _any_number(suffix: str) -> str:
    """As a pattern. A number after a letter counts samples. One alone may code for their type."""
    return re.sub(r"(?<=[A-Z])\d+", r"\\d+", re.escape(suffix).replace("\\-", "-"))
