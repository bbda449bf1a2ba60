"""Headings, values and numbers as people write them, and which values mean missing."""

import math
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from mmsub._util.errors import MmsubError

_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u200b\u200e\u200f\ufeff\u00ad")
)
_KEPT_AS_TEXT = re.compile(r"""="(.*)"|'([^']+)""")
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")
_NOT_A_WORD = re.compile(r"[\W_]+")
_JOINERS = re.compile(r"[ _]|(?<=[a-z])(-(?=[a-z])|\.$)")
_SUMMARY = re.compile(
    r"((grand |sub-?)?totals?|sum|mean|average|avg|median|mode|min(imum)?|max(imum)?|range|count"
    r"|lowest|highest|overall|all patients|(lower|upper|1st|3rd) quartile"
    r"|n|sd|s\.d|std|st(d|andard)?\.? ?dev(iation)?|se|sem|variance|iqr|(25|50|75)%)"
    r"[.:]?( ?\(.*\)| ?[±=].*| (age|value|patients|cases|samples))?:?"
)
_BOOLEANS = {"true": "yes", "false": "no"}
_MISSING = re.compile(
    r"[\[(<]?(|-+|\.|\?+|#?n[./]?a\.?|nan|nat|null|none|\\n|n[./]?d\.?|np|unk(nown)?|missing|pending"
    r"|blank|empty|discrepancy|completed|redacted|#null!"
    r"|not(available|applicable|evaluated|reported|done|performed|assessed|tested|known|recorded"
    r"|collected|specified|allowedtocollect))[\])>]?"
)
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groups} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, groups in (".,", ",.")
}


def clean(text: str) -> str:
    """Drop what nobody meant to type: stray spaces, typographic dashes, Excel's text markers."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_LOOKALIKES))
    text = " ".join(text.split())
    if text.startswith(("=", "'")) and (marked := _KEPT_AS_TEXT.fullmatch(text)):
        return (marked[1] or marked[2] or "").strip()
    return text


def heading_key(heading: str) -> str:
    """`Patient ID`, `PATIENT_ID` and `patient.id` are one heading."""
    return _NOT_A_WORD.sub("", clean(heading).casefold().replace("%", "percent"))


def outside(headings: Iterable[str], allowed: Iterable[str]) -> list[str]:
    """Those of `headings` that are not among `allowed`."""
    keys = set(map(heading_key, allowed))
    return [heading for heading in headings if heading_key(heading) not in keys]


# A column repeats a few values thousands of times.
@lru_cache(maxsize=4096)
def value_key(value: str) -> str:
    """`Luminal A` and `LUMINAL_A` are one value, as are `1` and `1.0`. Signs are kept."""
    key = _JOINERS.sub("", clean(value).casefold())
    if whole := _WHOLE_NUMBER.fullmatch(key):
        return whole[1]
    return _BOOLEANS.get(key, key)


def is_missing(value: str) -> bool:
    return _MISSING.fullmatch(value_key(value)) is not None


def is_summary(name: str) -> bool:
    """True for what stands in place of an ID in a row of totals, or in a pasted code fence."""
    return name.startswith("```") or _SUMMARY.fullmatch(name.casefold()) is not None


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few of `names`, for a message."""
    names = iter(names)
    shown = ", ".join(repr(str(name)[:100]) for name in islice(names, limit))
    others = sum(1 for _ in names)
    return f"{shown} and {others:,} more" if others else shown


def parse_number(text: str, mark: str) -> float | None:
    """The finite number in `text`, whose decimal mark is `mark`, or None."""
    text = clean(text)
    if not _NUMBERS[mark].fullmatch(text):
        return None
    number = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
    return number if math.isfinite(number) else None


def decimal_mark(texts: Iterable[str], *, delimiter: str, where: str) -> str:
    """The decimal mark that `texts` use.

    Each number has a mark by itself: a lone point or comma is never taken for thousands. The others
    can only refuse it, so that one patient's cell never changes another's value.
    """
    examples: dict[str, str] = {}
    is_sure = False
    for text in dict.fromkeys(texts):
        if "." not in text and "," not in text:
            continue
        if _EITHER_WAY.fullmatch(text):
            examples.setdefault(text[-4], text)
        elif marks := [mark for mark in _NUMBERS if parse_number(text, mark) is not None]:
            examples.setdefault(marks[0], text)
            is_sure = True
    stating = 'add `decimal: ","` or `decimal: "."` beside the path in the data file.'
    if len(examples) > 1:
        raise MmsubError(
            f"{where}: {examples[',']!r} and {examples['.']!r} do not have one decimal mark. Write "
            f"all numbers alike. Only if the other mark always separates thousands, {stating}"
        )
    mark = next(iter(examples), ".")
    # Only a file with semicolons gives a reason to doubt a point.
    if examples and not is_sure and (mark == "," or delimiter == ";"):
        raise MmsubError(
            f"{where}: {examples[mark]!r} could have decimals or thousands. To say which, {stating}"
        )
    return mark
