"""Copy number with one call a row, as in cBioPortal's long format."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mmsub.errors import MmsubError
from mmsub.modalities._cnv_scale import Caller, CnvSource, stronger
from mmsub.modalities._genes import UNMEASURED
from mmsub.progress import progress
from mmsub.readers.numbers import decimal_mark, parse_number
from mmsub.readers.sheets import Sheet
from mmsub.readers.spelling import clean, is_missing
from mmsub.types import Integers

MAX_CALLS = 1 << 30

_TEXT = pa.dictionary(pa.int32(), pa.string())


def read_long(
    sheet: Sheet, source: CnvSource, caller: Caller, genes: Sequence[int], sample: int, value: int
) -> tuple[list[list[str]], list[str], Integers]:
    """The names of the genes, the samples, and the calls. A pair without a row is unmeasured."""
    rows_of: dict[tuple[str, ...], int] = {}
    columns_of: dict[str, int] = {}
    highest: Integers = np.full((0, 0), UNMEASURED, dtype=np.int8)
    negated_lowest = highest.copy()
    first_row = sheet.first_row
    with progress(f"Reading {sheet.origin}") as advance:
        for text in sheet.blocks:
            if text.strip():
                cells = _parse(sheet, text, first_row, [*genes, sample, value])
                calls = _calls(sheet, source, caller, *cells[value], value, first_row)
                rows = _gene_rows([cells[column] for column in genes], rows_of)
                names, codes = cells[sample]
                columns = np.array([columns_of.setdefault(n, len(columns_of)) for n in names])
                shape = (len(rows_of), len(columns_of))
                if shape[0] * shape[1] > MAX_CALLS:
                    raise MmsubError(
                        f"{sheet.origin} is past the limit of {MAX_CALLS:,} genes times samples. "
                        "Keep only the samples that the study needs."
                    )
                highest, negated_lowest = _grown(highest, shape), _grown(negated_lowest, shape)
                at = rows * highest.shape[1] + columns[codes]
                np.maximum.at(highest.reshape(-1), at, calls)
                # In int8, minus UNMEASURED is UNMEASURED.
                np.maximum.at(negated_lowest.reshape(-1), at, -calls)
                advance(len(calls))
            first_row += text.count(b"\n")
    calls = np.empty((len(rows_of), len(columns_of)), dtype=np.int8)
    for row in range(len(calls)):
        calls[row] = stronger(highest[row], -negated_lowest[row])[: len(columns_of)]
    samples = list(columns_of)
    # Empty rows leave a sample without a name or a call.
    if "" in columns_of and (calls[:, columns_of[""]] == UNMEASURED).all():
        calls = np.delete(calls, columns_of[""], axis=1)
        samples.remove("")
    return [list(names) for names in zip(*rows_of, strict=True)], samples, calls


def _parse(
    sheet: Sheet, text: bytes, first_row: int, columns: Sequence[int]
) -> dict[int, tuple[list[str], Integers]]:
    """Each column's distinct cells, and which of them each row has."""
    names = [str(column) for column in range(len(sheet.headings))]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(text) + 1),
            pyarrow.csv.ParseOptions(delimiter=sheet.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, _TEXT)),
        )
    except pa.ArrowInvalid:
        rows = csv.reader(io.StringIO(text.decode()), delimiter=sheet.delimiter, quotechar=None)
        odd = (n for n, cells in enumerate(rows) if cells and len(cells) != len(names))
        raise MmsubError(
            f"{sheet.origin}, row {first_row + next(odd, 0)} does not have {len(names)} cells. "
            "Mend the row, or copy the file again if it is cut off."
        ) from None
    return {column: _distinct(table[column].combine_chunks()) for column in columns}


def _distinct(array: Any) -> tuple[list[str], Integers]:
    codes = np.frombuffer(array.indices.buffers()[1], np.int32, len(array))
    return [clean(cell) for cell in array.dictionary.to_pylist()], codes


def _calls(
    sheet: Sheet,
    source: CnvSource,
    caller: Caller,
    cells: list[str],
    codes: Integers,
    column: int,
    first_row: int,
) -> Integers:
    def where(row: int) -> str:
        return f"{sheet.origin}, row {first_row + row}, column {sheet.headings[column]!r}"

    mark = source.decimal or decimal_mark(cells, delimiter=sheet.delimiter, where=sheet.origin)
    numbers = np.array([parse_number(cell, mark) for cell in cells], dtype=np.float64)
    for code in np.flatnonzero(np.isnan(numbers)):
        if not is_missing(cells[code]):
            raise MmsubError(
                f"{where(int((codes == code).argmax()))}: {cells[code][:100]!r} is not a number. "
                "Correct it, or leave the cell empty."
            )
    return caller.calls(numbers[codes], where)


def _gene_rows(
    columns: Sequence[tuple[list[str], Integers]], rows_of: dict[tuple[str, ...], int]
) -> Integers:
    combined = np.zeros(len(columns[0][1]), dtype=np.int64)
    for cells, codes in columns:
        combined = combined * len(cells) + codes
    _, firsts, inverse = np.unique(combined, return_index=True, return_inverse=True)
    names = ([cells[code] for code in codes[firsts].tolist()] for cells, codes in columns)
    rows = [rows_of.setdefault(name, len(rows_of)) for name in zip(*names, strict=True)]
    return np.array(rows)[inverse]


def _grown(calls: Integers, shape: tuple[int, int]) -> Integers:
    """Room for `shape`, with some to spare so that copying stays rare."""
    room = [
        (0, 0 if need <= have else need + need // 4 - have)
        for have, need in zip(calls.shape, shape, strict=True)
    ]
    return np.pad(calls, room, constant_values=UNMEASURED) if np.any(room) else calls
