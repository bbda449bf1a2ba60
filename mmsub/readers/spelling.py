"""When two spellings of a heading or a value are the same, and which values mean missing."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import islice

_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u200b\u200e\u200f\ufeff\u00ad")
)
_KEPT_AS_TEXT = re.compile(r"""="(.*)"|'([^']+)""")
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")
_NOT_A_WORD = re.compile(r"[\W_]+")
_JOINERS = re.compile(r"[ _]|(?<=[a-z])(-(?=[a-z])|\.$)")
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average", "median")
_BOOLEANS = {"true": "yes", "false": "no"}
_MISSING = re.compile(
    r"[\[(<]?(|-+|\.|\?+|#?n[./]?a\.?|nan|nat|null|none|\\n|n[./]?d\.?|np|unk(nown)?|missing|pending"
    r"|blank|empty|discrepancy|completed|redacted|#null!"
    r"|not(available|applicable|evaluated|reported|done|performed|assessed|tested|known|recorded"
    r"|collected|specified|allowedtocollect))[\])>]?"
)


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
    return name.startswith("```") or name.casefold().rstrip(":") in _SUMMARIES


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few of `names`, for a message."""
    names = iter(names)
    shown = ", ".join(repr(str(name)[:100]) for name in islice(names, limit))
    others = sum(1 for _ in names)
    return f"{shown} and {others:,} more" if others else shown
