"""Finding the study's fields among a site's columns, and reading each patient's record."""

import difflib
import re
from collections.abc import Mapping, Sequence

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.modalities.clinical.fields import ClinicalField, ClinicalSource, SiteField
from mmsub.modalities.clinical.values import ValueReader
from mmsub.readers.headings import ID_HEADINGS
from mmsub.readers.reading import Reading
from mmsub.readers.records import Column, Records
from mmsub.readers.spelling import clean, heading_key, outside, some
from mmsub.settings import unknown_name

_REMARK = re.compile(r"\s*[(\[].*|[ _.]+(in[ _.]+)?(days|weeks|months|years|yrs)$", re.IGNORECASE)
# "Oestrogen" is abbreviated as "estrogen" is, and "Patient age" is about age.
_WORD = re.compile(r"(?:patient(?:'s)?[\W_]+)?(?:o(?=e))?([^\W_]+)")


def read_records(
    fields: Mapping[str, ClinicalField], source: ClinicalSource, reading: Reading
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
    used: set[str] = set()
    for name, known in headings.items():
        with reading.problems.caught():
            if sites[name].column:
                columns = tables.require(known[0], named_by_site=True)
            else:
                columns = tables.find(known)
            if not columns:
                absent[name] = known
                continue
            used.update(column.heading for column in columns)
            read_value = ValueReader(name, fields[name], sites[name], columns, source.decimal)
            values = tables.merge(columns, read_value)
            for patient, value in values.items():
                records[patient][name] = value
            reading.count(f"patients without {name}", len(records) - len(values))
    if len(absent) == len(headings):
        raise MmsubError(
            f"{tables.origin} has none of the study's fields ({some(fields, 20)}). Its headings "
            f"are {some(tables.headings, 12)}. Map them in the data file, as "
            f"`fields: {{{next(iter(fields))}: {{column: HEADING}}}}`."
        )
    if absent:
        unused = [heading for heading in tables.headings if heading not in used]
        if reading.fields is not None:
            unused = [heading for heading in unused if not outside([heading], reading.fields)]
        candidates = {
            name: _candidate(name, fields[name], known, unused, tables)
            for name, known in absent.items()
        }
        _report_absent(absent, candidates, unused, source, tables.origin, reading)
    return records


def _headings(name: str, field: ClinicalField, site: SiteField) -> list[str]:
    return [site.column] if site.column else field.known_headings(name, site.unit or field.unit)


def _report_absent(
    absent: Mapping[str, Sequence[str]],
    candidates: Mapping[str, str | None],
    unused: Sequence[str],
    source: ClinicalSource,
    origin: str,
    reading: Reading,
) -> None:
    """A new patient's table may lack fields, but an unknown heading must not pass for that."""
    under = f"under modalities.{reading.name} in the data file"
    lacking = []
    for name, similar in candidates.items():
        if similar is None:
            lacking.append(name)
        else:
            reading.problems.add(
                f"{origin} has no column for {name}, but has {similar!r}. If that is it, add "
                f"`fields: {{{name}: {{column: {similar!r}}}}}` {under}. If not, add {name} to "
                "`not_recorded` there."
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


def _candidate(
    name: str, field: ClinicalField, known: Sequence[str], unused: Sequence[str], tables: Records
) -> str | None:
    """An unused heading that may be this field's: misspelt, or related and with fitting values."""
    for heading in unused:
        if any(_resembles(heading, own) for own in known) or (
            any(_is_related(heading, own) for own in known)
            and _values_fit(name, field, tables.find([heading]))
        ):
            return heading
    return None


def _is_related(heading: str, known: str) -> bool:
    """True if both start with one word, as "ER IHC" and "ER status", or one spells it out."""
    one, other = _words(heading), _words(known)
    return bool(one and other) and (
        one[0] == other[0] or _spells_out(one, other[0]) or _spells_out(other, one[0])
    )


def _words(heading: str) -> list[str]:
    """A name such as HER-2 is one word."""
    return _WORD.findall(re.sub(r"-(?=\d)", "", clean(heading).casefold()))


def _spells_out(words: Sequence[str], abbreviation: str) -> bool:
    return len(abbreviation) > 1 and "".join(word[0] for word in words).startswith(abbreviation)


def _values_fit(name: str, field: ClinicalField, columns: Sequence[Column]) -> bool:
    try:
        read_value = ValueReader(name, field, SiteField(), columns, None)
        values = {read_value(cell) for column in columns for cell in set(column.cells())}
    except MmsubError, ValueError:
        return False
    return bool(values - {None})


def _resembles(heading: str, known: str) -> bool:
    """True for a slip of a letter or two, or a remark such as "(days)"."""
    one, other = heading_key(_REMARK.sub("", heading)), heading_key(known)
    longest = max(len(one), len(other))
    slips = 0 if longest < 3 else 1 if longest < 9 else 2
    if not one or abs(len(one) - len(other)) > slips:
        return False
    blocks = difflib.SequenceMatcher(None, one, other).get_matching_blocks()
    return longest - sum(block.size for block in blocks) <= slips
