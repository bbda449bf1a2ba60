"""The layouts of copy-number tables: genes as rows, samples as rows, or one call a row."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mmsub._util.arrays import Integers
from mmsub._util.errors import MmsubError
from mmsub._util.progress import progress
from mmsub.modalities.cnv.genes import UNKNOWN_GENE, UNMEASURED, gene_table
from mmsub.modalities.cnv.scale import Caller, CnvSource, stronger
from mmsub.readers.matrices import (
    GENE_ANNOTATIONS,
    GENE_HEADINGS,
    open_matrix,
    read_blocks,
    select_columns,
)
from mmsub.readers.reading import Reading
from mmsub.readers.records import find_id_column
from mmsub.readers.spelling import clean, decimal_mark, heading_key, is_missing, parse_number
from mmsub.readers.tables import ID_HEADINGS, PATIENT_HEADINGS, ROW_NUMBER_HEADINGS, Sheet

MAX_CALLS = 1 << 30
_TEXT = pa.dictionary(pa.int32(), pa.string())
_VALUE_HEADINGS = ("value", "call", "cna", "alteration", "copynumber")
_SEGMENT_HEADINGS = ("segmean", "segmentmean")
_MOST_NUMBERED_SAMPLES = 5000
_CALL = re.compile(r"-?\d([.,]\d*)?|NA|")
_GCT_VERSION = re.compile(r"#1\.[23]")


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


@dataclass(frozen=True)
class FileCalls:
    """Calls as the file has them: genes by samples, with repeats and unknown genes.

    Attributes:
        gene_names: One list for each column that names the genes.
        are_samples: False if the file says that `samples` are patients.
    """

    origin: str
    gene_names: Sequence[Sequence[str]]
    samples: Sequence[str]
    calls: Integers
    are_samples: bool = True


def read_calls(source: CnvSource, reading: Reading) -> FileCalls:
    sheet = open_matrix(source, reading, GENE_HEADINGS)
    keys = [heading_key(heading) for heading in sheet.headings[: sheet.named_width]]
    if any(key in _SEGMENT_HEADINGS for key in keys):
        raise MmsubError(f"{sheet.origin} holds segments. Make calls per gene, as GISTIC2 does.")
    caller = Caller(source, sheet.origin)
    id_keys = [heading_key(source.id_column)] if source.id_column else ID_HEADINGS
    genes, samples, values = (
        [keys.index(key) for key in known if key in keys]
        for known in (GENE_HEADINGS, id_keys, _VALUE_HEADINGS)
    )
    if genes and samples and values:
        names, sample_names, calls = read_long(sheet, source, caller, genes, samples[0], values[0])
        are_samples = keys[samples[0]] not in PATIENT_HEADINGS
        found = FileCalls(sheet.origin, names, sample_names, calls, are_samples)
    elif _headings_are_genes(sheet.headings, has_gene_column=bool(genes)):
        found = _samples_as_rows(sheet, source, caller, keys)
    else:
        found = _genes_as_rows(sheet, source, caller, keys)
    caller.check_whole_file()
    return found


def _headings_are_genes(headings: Sequence[str], *, has_gene_column: bool) -> bool:
    """A few samples can look like genes: C2 is a symbol, P1 an old one, and 1001 an Entrez ID."""
    could_be_entrez = len(headings) > _MOST_NUMBERED_SAMPLES and not has_gene_column
    spread = headings[:: 1 + len(headings) // 400]
    names = [name if could_be_entrez or not name.isdecimal() else "" for name in spread]
    genes, by_alias = gene_table().identify([names])
    return int(np.count_nonzero((genes != UNKNOWN_GENE) & ~by_alias)) > max(10, len(names) / 4)


def _text_first(sheet: Sheet, keys: Sequence[str], text: Collection[str]) -> tuple[Sheet, int]:
    """Move the columns whose keys are in `text` to the front, and count them."""
    columns = [column for column, key in enumerate(keys) if key in text]
    # The first column is text whatever its heading, unless it plainly holds values.
    holds_values = all(_CALL.fullmatch(cells[0]) for cells in sheet.preview)
    if 0 not in columns and not (columns and holds_values and keys[0] not in ROW_NUMBER_HEADINGS):
        columns.insert(0, 0)
    others = sorted(set(range(len(keys))) - set(columns))
    return select_columns(sheet, columns + others), len(columns)


def _read_grid(
    sheet: Sheet, source: CnvSource, caller: Caller, label_columns: int, skip_rows: int = 0
) -> tuple[list[list[str]], Integers]:
    labels: list[list[str]] = []
    calls = []
    for block in read_blocks(sheet, label_columns, decimal=source.decimal, skip_rows=skip_rows):

        def where(row: int, column: int, numbers: list[int] = block.row_numbers) -> str:
            heading = sheet.headings[label_columns + column]
            return f"{sheet.origin}, row {numbers[row]}, column {heading!r}"

        labels += block.labels
        calls.append(caller.calls(block.values, where))
    if not calls:
        raise MmsubError(f"{sheet.origin} has a header but no rows. Export or copy it again.")
    return labels, np.concatenate(calls)


def _genes_as_rows(sheet: Sheet, source: CnvSource, caller: Caller, keys: list[str]) -> FileCalls:
    sizes = []
    if len(sheet.above) == 2 and _GCT_VERSION.fullmatch(sheet.above[0][0]):
        sizes = [int(size) for size in " ".join(sheet.above[1]).split() if size.isdecimal()]
    # GCT 1.3 states how many columns and rows of annotations it has.
    if len(sizes) == 4:
        count, skip_rows = 1 + sizes[2], sizes[3]
    else:
        (sheet, count), skip_rows = _text_first(sheet, keys, GENE_ANNOTATIONS), 0
    labels, calls = _read_grid(sheet, source, caller, count, skip_rows)
    if sizes and sizes[0] != len(labels):
        raise MmsubError(
            f"{sheet.origin} states {sizes[0]:,} rows and has {len(labels):,}. "
            "Copy it again if it is cut off, or correct its second line."
        )
    naming = [at for at in range(count) if heading_key(sheet.headings[at]) in GENE_HEADINGS]
    names = [[cells[column] for cells in labels] for column in naming or [0]]
    return FileCalls(sheet.origin, names, sheet.headings[count : sheet.named_width], calls)


def _samples_as_rows(sheet: Sheet, source: CnvSource, caller: Caller, keys: list[str]) -> FileCalls:
    text = {*ID_HEADINGS, "studyid", heading_key(source.id_column or "id")}
    sheet, count = _text_first(sheet, keys, text)
    column = 0
    if count > 1 or source.id_column:
        column = find_id_column(sheet.origin, sheet.headings[:count], source.id_column)
    labels, calls = _read_grid(sheet, source, caller, count)
    return FileCalls(
        origin=sheet.origin,
        gene_names=[sheet.headings[count : sheet.named_width]],
        samples=[cells[column] for cells in labels],
        calls=calls.T,
        are_samples=heading_key(sheet.headings[column]) not in PATIENT_HEADINGS,
    )
