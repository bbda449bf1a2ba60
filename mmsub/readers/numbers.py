"""Numbers as people write them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Iterable

from mmsub.errors import MmsubError
from mmsub.readers.spelling import clean

_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groups} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, groups in (".,", ",.")
}


def parse_number(text: str, mark: str) -> float | None:
    """The finite number in `text`, whose decimal mark is `mark`, or None."""
    text = clean(text)
    if not _NUMBERS[mark].fullmatch(text):
        return None
    number = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
    return number if math.isfinite(number) else None


def decimal_mark(texts: Iterable[str], *, delimiter: str, where: str) -> str:
    """The decimal mark that `texts` use. `1,234` alone could be either, and is refused."""
    doubtful = None
    for text in texts:
        if "." not in text and "," not in text:
            continue
        if _EITHER_WAY.fullmatch(text):
            # Only a file with semicolons gives a reason to doubt a point.
            if "," in text or delimiter == ";":
                doubtful = text
            continue
        marks = [mark for mark in _NUMBERS if parse_number(text, mark) is not None]
        if len(marks) == 1:
            return marks[0]
    if doubtful:
        raise MmsubError(
            f"{where}: {doubtful!r} could have decimals or thousands. "
            'Add `decimal: ","` or `decimal: "."` beside the path in the data file.'
        )
    return "."
