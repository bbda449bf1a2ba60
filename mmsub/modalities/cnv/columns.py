"""A few columns of a table with millions of rows, such as segments or mutations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mmsub._util.arrays import Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub._util.progress import progress
from mmsub.readers.rows import Sheet, split_rows
from mmsub.readers.spelling import (
    clean,
    decimal_mark,
    heading_key,
    is_missing,
    parse_number,
    value_key,
)

_TEXT = pa.dictionary(pa.int32(), pa.string())


def find_column(sheet: Sheet, keys: Sequence[str]) -> int | None:
    """The column of the first of `keys` that heads one."""
    own = [heading_key(heading) for heading in sheet.headings]
    return next((own.index(key) for key in keys if key in own), None)


@dataclass(frozen=True)
class Rows:
    """Some rows. Each column is held as its distinct cells, and which of them each row has."""

    sheet: Sheet
    row_numbers: Sequence[int]
    columns: Mapping[int, tuple[list[str], Integers]]

    def where(self, row: int, column: int) -> str:
        heading = self.sheet.headings[column]
        return f"{self.sheet.origin}, row {self.row_numbers[row]}, column {heading!r}"

    def text(self, column: int) -> tuple[list[str], Integers]:
        cells, codes = self.columns[column]
        return [clean(cell) for cell in cells], codes

    def numbers(
        self, column: int, decimal: str | None, words: Mapping[str, float] | None = None
    ) -> Floats:
        """NaN where one is missing. `words` gives the numbers of other cells, by `value_key`."""
        cells, codes = self.columns[column]
        if decimal != "," and self.sheet.delimiter != ";":
            with suppress(ValueError):
                if not np.isinf(plain := np.array([c or "nan" for c in cells], np.float64)).any():
                    return plain[codes]
        cells = [clean(cell) for cell in cells]
        origin, delimiter = self.sheet.origin, self.sheet.delimiter
        mark = decimal or decimal_mark(cells, delimiter=delimiter, where=origin)
        numbers = np.array([parse_number(cell, mark) for cell in cells], dtype=np.float64)
        for code in np.flatnonzero(np.isnan(numbers)):
            if words and value_key(cells[code]) in words:
                numbers[code] = words[value_key(cells[code])]
            elif not is_missing(cells[code]):
                raise MmsubError(
                    f"{self.where(int((codes == code).argmax()), column)}: {cells[code][:100]!r} "
                    "is not a number. Correct it, or leave the cell empty."
                )
        return numbers[codes]


def read_rows(sheet: Sheet, columns: Sequence[int]) -> Iterator[Rows]:
    """A block at a time. An empty row may come as empty cells."""
    first_row = sheet.first_row
    with progress(f"Reading {sheet.origin}") as advance:
        for text in sheet.blocks:
            if text.strip():
                rows = _regular_rows(sheet, text, first_row, columns) or _any_rows(
                    replace(sheet, first_row=first_row, blocks=iter([text])), columns
                )
                if rows.row_numbers:
                    yield rows
                advance(len(rows.row_numbers))
            first_row += text.count(b"\n")


def _regular_rows(sheet: Sheet, text: bytes, first_row: int, columns: Sequence[int]) -> Rows | None:
    """Arrow is several times quicker, where each line is one row of the header's width."""
    names = [str(column) for column in range(len(sheet.headings))]
    wanted = [str(column) for column in set(columns)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(
                column_names=names, block_size=len(text) + 1, use_threads=False
            ),
            pyarrow.csv.ParseOptions(delimiter=sheet.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, _TEXT), include_columns=wanted
            ),
        )
    except pa.ArrowInvalid:
        return None
    found = {int(name): _distinct(table[name].combine_chunks()) for name in wanted}
    repeats_header = all(sheet.headings[at] in cells for at, (cells, _) in found.items())
    if repeats_header or len(table) != text.count(b"\n") + (not text.endswith(b"\n")):
        return None
    return Rows(sheet, range(first_row, first_row + len(table)), found)


def _distinct(array: Any) -> tuple[list[str], Integers]:
    codes = np.frombuffer(array.indices.buffers()[1], np.int32, len(array))
    return array.dictionary.to_pylist(), codes


def _any_rows(sheet: Sheet, columns: Sequence[int]) -> Rows:
    rows = [
        (number, cells)
        for number, cells in split_rows(sheet)
        if not cells[0].startswith(("#", "```"))
    ]
    found = {}
    for column in columns:
        code_of: dict[str, int] = {}
        codes = [code_of.setdefault(cells[column], len(code_of)) for _, cells in rows]
        found[column] = list(code_of), np.array(codes, dtype=np.intp)
    return Rows(sheet, [number for number, _ in rows], found)
