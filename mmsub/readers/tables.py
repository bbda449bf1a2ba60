"""A user's table as text, cell by cell. For a large table of numbers, see `matrices`."""

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mmsub.readers.headings import ID_HEADINGS
from mmsub.readers.rows import MAX_ROWS, open_sheet, split_rows
from mmsub.readers.sources import TableSource
from mmsub.readers.spelling import clean, heading_key, is_missing, value_key

MAX_TABLE_BYTES = 256 << 20
MAX_TABLE_CELLS = 50_000_000
# As REDCap heads a checkbox: in a raw export, and in one with labels.
_CHECKBOX = re.compile(r"(.+?)(?:___(.+)| ?\(choice=(.+)\))")
_UNTICKED = ("0", "no", "unchecked")


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of text under headings. `row_numbers` are the rows' places in the file."""

    origin: str
    headings: list[str]
    delimiter: str
    rows: list[list[str]]
    row_numbers: list[int]

    @cached_property
    def keys(self) -> list[str]:
        return [heading_key(heading) for heading in self.headings]

    def find(self, headings: Sequence[str]) -> list[int]:
        """The columns that go by any of `headings`, in the order of `headings`."""
        wanted = dict.fromkeys(map(heading_key, headings))
        return [column for key in wanted for column, own in enumerate(self.keys) if own == key]

    def column(self, column: int) -> list[str]:
        cells = [row[column] for row in self.rows]
        cleaned = {cell: clean(cell) for cell in set(cells)}
        return [cleaned[cell] for cell in cells]

    def ticked(self, heading: str) -> Table | None:
        """The checkboxes of the question `heading`, as one column of the choices ticked."""
        boxes = {
            column: box[2] or box[3]
            for column, own in enumerate(self.headings)
            if (box := _CHECKBOX.fullmatch(own)) and heading_key(box[1]) == heading_key(heading)
        }
        if not boxes:
            return None
        rows = [
            [" + ".join(choice for column, choice in boxes.items() if _is_ticked(cells[column]))]
            for cells in self.rows
        ]
        return replace(self, headings=[heading], rows=rows)

    def where(self, row: int, column: int) -> str:
        return f"{self.origin}, row {self.row_numbers[row]}, column {self.headings[column]!r}"


def question_of(heading: str) -> str:
    """The heading, without the choice if it is a checkbox's."""
    return box[1] if (box := _CHECKBOX.fullmatch(heading)) else heading


def _is_ticked(cell: str) -> bool:
    return not is_missing(cell) and value_key(cell) not in _UNTICKED


def read_table(
    path: Any, source: TableSource | None = None, *, headings: Collection[str] = (), name: str = ""
) -> Table:
    """Read a file or a DataFrame. `headings` that it should have help to find its header."""
    path = Path(path) if isinstance(path, str) else path
    sheet = open_sheet(
        path,
        source or TableSource(path=path),
        keys={*ID_HEADINGS, *map(heading_key, headings)},
        max_bytes=MAX_TABLE_BYTES,
        name=name,
    )
    rows: list[list[str]] = []
    numbers = []
    for number, cells in split_rows(sheet, min(MAX_ROWS, MAX_TABLE_CELLS // len(sheet.headings))):
        # Most cells repeat a few values, and then share their memory.
        rows.append(list(map(sys.intern, cells)))
        numbers.append(number)
    return Table(sheet.origin, sheet.headings, sheet.delimiter, rows, numbers)
