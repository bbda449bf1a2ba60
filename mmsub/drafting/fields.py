"""Proposing a clinical field for a column: its type, and its categories or range."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mmsub.modalities.clinical.values import read_band
from mmsub.readers.spelling import (
    parse_number,
    some,
    value_key,
)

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
_CODE = re.compile(r"9+|9+[78]|8{2,}|7{2,}|9{2,}\.9+|-(1|8+|9+)")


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
