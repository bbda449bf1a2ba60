"""Which of a site's unused columns may hold a field that it seems to lack."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mmsub._util.errors import MmsubError
from mmsub.modalities.clinical.fields import ClinicalField, SiteField
from mmsub.modalities.clinical.values import ValueReader, is_slip
from mmsub.readers.headings import OUTCOME_WORDS, heading_words
from mmsub.readers.records import Column, Records
from mmsub.readers.spelling import clean, heading_key, is_missing

_REMARK = re.compile(r"\s*[(\[].*|[ _.]+(in[ _.]+)?(days|weeks|months|years|yrs)$", re.IGNORECASE)
# "Oestrogen" is abbreviated as "estrogen" is, and "Patient age" is about age.
_WORD = re.compile(r"(?:patient(?:'s)?[\W_]+)?(?:o(?=e))?([^\W_]+)")
# Measured at another time or in another tumour, or another measure of the same thing.
_SOMETHING_ELSE = re.compile(
    rf"\b({OUTCOME_WORDS}|metasta\w*|last|current|menarche|birth|family|mother|first)\b"
)
_STEM = 7


@dataclass(frozen=True)
class Offer:
    """A heading, and the category that each of its misspelt values stands for."""

    heading: str
    values: Mapping[str, str]


def find_offers(
    fields: Mapping[str, ClinicalField], unused: Sequence[str], records: Records
) -> dict[str, list[Offer]]:
    """By field. A column is offered only for the fields that it suits best, present or not."""
    offers: dict[str, list[Offer]] = {}
    for heading in unused:
        scores, values = {}, {}
        for name, field in fields.items():
            known = field.known_headings(name, None)
            is_misspelt = any(_resembles(heading, own) for own in known)
            if not is_misspelt and not _is_about(heading, name, field):
                continue
            slips = _slips(name, field, records.find([heading]))
            if is_misspelt or slips is not None:
                words = set(_words(heading))
                shared = [len(words.intersection(_words(own))) for own in known]
                scores[name], values[name] = (is_misspelt, shared[-1], max(shared)), slips or {}
        for name in (name for name, score in scores.items() if score == max(scores.values())):
            offers.setdefault(name, []).append(Offer(heading, values[name]))
    return offers


def _words(heading: str) -> list[str]:
    """A name such as HER-2 is one word."""
    return _WORD.findall(re.sub(r"-(?=\d)", "", clean(heading).casefold()))


def _resembles(heading: str, known: str) -> bool:
    """True for a slip or a remark such as "(days)". In an abbreviation, every letter counts."""
    one, first = heading_key(_REMARK.sub("", heading)), next(iter(_words(known)), "")
    if not one or (len(first) <= 4 and not one.startswith(first)):
        return False
    return is_slip(one, heading_key(known)) and not _is_something_else(heading, known)


def _is_something_else(heading: str, known: str) -> bool:
    own, others = (" ".join(heading_words(text)) for text in (known, heading))
    return any(found[0] not in own for found in _SOMETHING_ELSE.finditer(others))


def _is_about(heading: str, name: str, field: ClinicalField) -> bool:
    """True if it has the word that the field's name starts with, or its stem, or spells it out."""
    words, own = _words(heading), _words(name)
    if not words or not own or _is_something_else(heading, name):
        return False
    single = [found for known in field.headings if len(found := _words(known)) == 1]
    initials = "".join(word[0] for word in words)
    return (len(words[0]) > 1 and "".join(word[0] for word in own).startswith(words[0])) or any(
        subject[:_STEM] in (word[:_STEM] for word in words)
        or (len(subject) > 1 and _spells_out(initials, subject, field))
        for subject, *_ in (own, *single)
    )


def _spells_out(initials: str, abbreviation: str, field: ClinicalField) -> bool:
    """Any numbers fit a numerical field, so there the initials must come first."""
    return abbreviation in initials if field.categories else initials.startswith(abbreviation)


def _slips(name: str, field: ClinicalField, columns: Sequence[Column]) -> dict[str, str] | None:
    """The misspelt values, or None unless most of the columns' values are the field's."""
    try:
        read_value = ValueReader(name, field, SiteField(), columns, None)
    except MmsubError:
        return None
    cells = [cell for column in columns for cell in column.cells() if not is_missing(cell)]
    slips, fitting = {}, set()
    for cell in dict.fromkeys(cells):
        try:
            fitting.update([cell] if read_value(cell) is not None else [])
        except ValueError:
            if meant := read_value.misspelt(cell):
                slips[cell] = meant
    fits = sum(cell in fitting or cell in slips for cell in cells)
    says_percent = any(
        "%" in text or "perc" in text.lower() for text in (columns[0].heading, *cells)
    )
    is_score = "score" in columns[0].heading.lower() or max(read_value.numbers, default=0) <= 10
    if field.unit == "%" and is_score and not says_percent:
        return None
    return slips if 2 * fits > len(cells) else None
