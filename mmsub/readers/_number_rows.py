"""Turning rows of delimited numbers into an array, quickly."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmsub.errors import MmsubError
from mmsub.readers.numbers import decimal_mark, parse_number
from mmsub.readers.sheets import Sheet
from mmsub.readers.spelling import clean, is_missing
from mmsub.types import Array

# Only for speed: any other spelling of a missing value takes the slow path to the same result.
_COMMON_MISSING = ["", "NA", "N/A", "NaN", "nan", "null", "#N/A", "[Not Available]", "'--"]
_NEGATIVE = 64
_NOT_A_DIGIT = 127
_DIGITS = bytearray([_NOT_A_DIGIT] * 256)
for _digit in range(10):
    _DIGITS[ord("0") + _digit] = _digit
    _DIGITS[ord("0") + _digit + _NEGATIVE] = -_digit % 256


class NumberParser:
    """Tries the quickest way first. Only the slowest accepts odd spellings and names mistakes."""

    def __init__(self, sheet: Sheet, headings: Sequence[str], decimal: str | None) -> None:
        self.sheet = sheet
        self.headings = headings
        self.delimiter = sheet.delimiter.encode()
        self.decimal = decimal

    def parse(self, rows: list[bytes], numbers: list[int]) -> Array:
        values = self._single_digits(rows)
        if values is None:
            values = self._plain_numbers(rows)
        return self._cell_by_cell(rows, numbers) if values is None else values

    def _single_digits(self, rows: list[bytes]) -> Array | None:
        """Once each minus sign is folded into its digit, every other byte is a value."""
        width = len(self.headings)
        if len(rows[0]) > 3 * width:
            return None
        text = np.frombuffer(b"\n".join([b"", *rows, b""]), np.uint8)
        if text.max() > ord("9") + 2:
            return None
        folded = text[1:] + (text[:-1] == ord("-")).view(np.uint8) * np.uint8(_NEGATIVE)
        pairs = folded.tobytes().translate(None, b"-")
        if len(pairs) != 2 * width * len(rows):
            return None
        grid = np.frombuffer(pairs, "<u2").reshape(len(rows), width)
        after = grid >> 8
        if (after[:, :-1] != self.delimiter[0]).any() or (after[:, -1] != ord("\n")).any():
            return None
        digits = grid.astype(np.uint8).tobytes().translate(_DIGITS)
        if _NOT_A_DIGIT in digits:
            return None
        return np.frombuffer(digits, np.int8).reshape(grid.shape)

    def _plain_numbers(self, rows: list[bytes]) -> Array | None:
        """Arrow is quickest on one long column, so each delimiter becomes a line break."""
        import pyarrow as pa
        import pyarrow.csv

        if any(row.count(self.delimiter) != len(self.headings) - 1 for row in rows):
            return None
        text = b"\n".join([*rows, b""]).translate(bytes.maketrans(self.delimiter, b"\n"))
        if b"." in text or b"," in text:
            self._settle_decimal(line.decode().strip('" \n') for line in io.BytesIO(text))
        try:
            column = pyarrow.csv.read_csv(
                pa.py_buffer(text),
                pyarrow.csv.ReadOptions(column_names=["value"]),
                pyarrow.csv.ParseOptions(delimiter="\x01", ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types={"value": pa.float64()},
                    null_values=_COMMON_MISSING,
                    decimal_point=self.decimal or ".",
                ),
            )["value"]
        except pa.ArrowInvalid:
            return None
        values = np.concatenate([_with_nans(chunk) for chunk in column.chunks])
        if len(values) != len(rows) * len(self.headings) or np.isinf(values).any():
            return None
        return values.reshape(len(rows), -1)

    def _settle_decimal(self, cells: Iterator[str]) -> None:
        if self.decimal is None:
            sheet = self.sheet
            self.decimal = decimal_mark(cells, delimiter=sheet.delimiter, where=sheet.origin)

    def _cell_by_cell(self, rows: list[bytes], numbers: list[int]) -> Array:
        width = len(self.headings)
        grid = []
        for row, number in zip(rows, numbers, strict=True):
            try:
                cells = next(csv.reader([row.decode()], delimiter=self.sheet.delimiter)) or [""]
            except csv.Error:
                cells = []
            if len(cells) < width or "".join(cells[width:]).strip():
                raise MmsubError(self.wrong_width(number, len(cells)))
            grid.append(cells[:width])
        distinct = dict.fromkeys(cell for cells in grid for cell in cells)
        if any(("." in cell or "," in cell) and not is_missing(cell) for cell in distinct):
            self._settle_decimal(map(clean, distinct))
        meaning = {}
        for cell in distinct:
            value = parse_number(cell, self.decimal or ".")
            if value is None and not is_missing(cell):
                at = next(at for at, cells in enumerate(grid) if cell in cells)
                raise MmsubError(
                    f"{self.sheet.origin}, row {numbers[at]}, column "
                    f"{self.headings[grid[at].index(cell)]!r}: {cell[:100]!r} is not a number. "
                    "Correct it, leave the cell empty, or remove a row or column of text."
                )
            meaning[cell] = np.nan if value is None else value
        return np.array([[meaning[cell] for cell in cells] for cells in grid], dtype=np.float64)

    def wrong_width(self, number: int, found: int) -> str:
        return (
            f"{self.sheet.origin}, row {number} has {found:,} values under "
            f"{len(self.headings):,} headings. Mend the row, or copy a cut-off file again."
        )


def _with_nans(array: Any) -> Array:
    """As Arrow's `to_numpy`, which would import pandas."""
    validity, content = array.buffers()
    values = np.frombuffer(content, np.float64, len(array))
    if not array.null_count:
        return values
    valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=len(array), bitorder="little")
    return np.where(valid, values, np.nan)
