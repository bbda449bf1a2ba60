"""Large tables of numbers, read a block at a time."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from mmsub._util.arrays import Array
from mmsub._util.errors import MmsubError
from mmsub._util.progress import progress
from mmsub.readers.headings import ID_HEADINGS, PATIENT_HEADINGS, ROW_NUMBER_HEADINGS
from mmsub.readers.reading import Reading
from mmsub.readers.records import check_id
from mmsub.readers.rows import Sheet, limited_blocks, open_sheet, split_rows
from mmsub.readers.sources import TableSource
from mmsub.readers.spelling import (
    clean,
    decimal_mark,
    heading_key,
    is_missing,
    is_summary,
    parse_number,
    some,
    value_key,
)
from mmsub.readers.streams import CHUNK_BYTES

# Only for speed: any other spelling of a missing value takes the slow path to the same result.
_COMMON_MISSING = ["", "NA", "N/A", "NaN", "nan", "null", "#N/A", "[Not Available]", "'--"]
_CELLS_TO_JUDGE = 300
_CACHED_CELLS = 1 << 16
MAX_MATRIX_BYTES = 3 << 30
_GENE_LIKE_A_SUMMARY = "MAX"
GENE_HEADINGS = (
    *("hugosymbol", "genesymbol", "symbol", "gene", "genes", "genename", "hgncsymbol", "name"),
    *("entrezgeneid", "entrezid", "entrez", "locusid", "geneid"),
    *("ensemblgeneid", "ensemblid", "ensembl"),
)
GENE_ANNOTATIONS = (
    *GENE_HEADINGS,
    *("cytoband", "description", "chromosome", "chrom", "chr", "start", "end", "strand"),
    *("note", "notes", "comment", "comments", "remarks"),
    *("chromosomename", "seqnames", "band", "arm", "locus", "biotype", "genebiotype", "genetype"),
    *("startposition", "endposition", "genestart", "geneend", "width", "length", "genelength"),
    *("externalgenename", "entrezgene", "hgncid", "refseq", "genomiccoordinate"),
)
FEATURE_HEADINGS = (
    *GENE_HEADINGS,
    *("feature", "featureid", "probe", "probeid", "idref", "cpg", "entitystableid"),
    "compositeelementref",
)
_FEATURE_NAME = re.compile(r"cg\d{8}|ENS[GT]\d{11}.*|hsa-.+|ILMN_\d+|.+_at|NM_\d+.*", re.IGNORECASE)


class NumberParser:
    """Tries the quickest way first. Only the slowest accepts odd spellings and names mistakes."""

    def __init__(
        self, sheet: Sheet, headings: Sequence[str], decimal: str | None, words: Mapping[str, float]
    ) -> None:
        self.sheet = sheet
        self.headings = headings
        self.delimiter = sheet.delimiter.encode()
        self.decimal = decimal
        self.words = words
        self._earlier: list[str] = []

    def parse(self, rows: list[bytes], numbers: list[int]) -> Array:
        values = self._single_digits(rows)
        if values is None:
            values = self._plain_numbers(rows)
        return self._cell_by_cell(rows, numbers) if values is None else values

    def _single_digits(self, rows: list[bytes]) -> Array | None:
        width = len(self.headings)
        if len(rows[0]) > 3 * width:
            return None
        values = np.empty((len(rows), width), np.int8)
        step = 1 + _CACHED_CELLS // width
        for at in range(0, len(rows), step):
            if not _fill_with_digits(values[at : at + step], rows[at : at + step], self.delimiter):
                return None
        return values

    def _plain_numbers(self, rows: list[bytes]) -> Array | None:
        """Arrow is quickest on one long column, so each delimiter becomes a line break."""
        import pyarrow as pa
        import pyarrow.csv

        if any(row.count(self.delimiter) != len(self.headings) - 1 for row in rows):
            return None
        text = b"\n".join([*rows, b""]).translate(bytes.maketrans(self.delimiter, b"\n"))
        # Arrow refuses a block that has any other mark, so the first few cells speak for all.
        marked = (line for line in io.BytesIO(text) if b"." in line or b"," in line)
        cells = islice(marked, _CELLS_TO_JUDGE if b"." in text or b"," in text else 0)
        mark = self._decimal_mark(line.decode().strip('" \n') for line in cells)
        # Arrow's threads may be the last to hold the buffer. One that Python owns would then need
        # the interpreter's lock, and hang a process that is exiting.
        owned = pa.BufferOutputStream()
        owned.write(text)
        try:
            column = pyarrow.csv.read_csv(
                owned.getvalue(),
                pyarrow.csv.ReadOptions(column_names=["value"]),
                pyarrow.csv.ParseOptions(delimiter="\x01", ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types={"value": pa.float64()},
                    null_values=_COMMON_MISSING,
                    decimal_point=mark,
                ),
            )["value"]
        except pa.ArrowInvalid:
            return None
        values = np.concatenate([_with_nans(chunk) for chunk in column.chunks])
        if len(values) != len(rows) * len(self.headings) or np.isinf(values).any():
            return None
        return values.reshape(len(rows), -1)

    def _decimal_mark(self, cells: Iterable[str]) -> str:
        if self.decimal:
            return self.decimal
        marked = [cell for cell in cells if "." in cell or "," in cell]
        sheet = self.sheet
        mark = decimal_mark(self._earlier + marked, delimiter=sheet.delimiter, where=sheet.origin)
        self._earlier += marked[: _CELLS_TO_JUDGE - len(self._earlier)]
        return mark

    def _cell_by_cell(self, rows: list[bytes], numbers: list[int]) -> Array:
        width = len(self.headings)
        grid = []
        for row, number in zip(rows, numbers, strict=True):
            try:
                lines, delimiter = [row.decode()], self.sheet.delimiter
                cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)) or [""]
            except csv.Error:
                cells = []
            if len(cells) < width or "".join(cells[width:]).strip():
                raise MmsubError(self.wrong_width(number, len(cells)))
            grid.append(cells[:width])
        distinct = dict.fromkeys(cell for cells in grid for cell in cells)
        mark = self._decimal_mark(map(clean, distinct))
        meaning = {}
        for cell in distinct:
            value = parse_number(cell, mark)
            if value is None:
                value = self.words.get(value_key(cell))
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
            f"{len(self.headings):,} headings. Fix the row, or copy a cut-off file again."
        )


def _fill_with_digits(values: Array, rows: list[bytes], delimiter: bytes) -> bool:
    """Fill `values` from the bytes before each cell's end, if all cells are one signed digit."""
    text = np.frombuffer(b"\n".join([b"\n", *rows, b""]), np.int8)
    two_back, one_back, here = text[:-2], text[1:-1], text[2:]
    ends = np.flatnonzero((here == ord(delimiter)) | (here == ord("\n")))
    width = values.shape[1]
    if len(ends) != values.size or (here[ends[width - 1 :: width]] != ord("\n")).any():
        return False
    digits, negative = one_back.take(ends) - ord("0"), two_back.take(ends) == ord("-")
    np.multiply(digits, 1 - 2 * negative.view(np.int8), out=values.reshape(-1))
    has_nothing_else = len(here) == 2 * values.size + np.count_nonzero(negative)
    return bool(has_nothing_else and digits.view(np.uint8).max() <= 9)


def _with_nans(array: Any) -> Array:
    """As Arrow's `to_numpy`, which would import pandas."""
    validity, content = array.buffers()
    values = np.frombuffer(content, np.float64, len(array))
    if not array.null_count:
        return values
    valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=len(array), bitorder="little")
    return np.where(valid, values, np.nan)


@dataclass(frozen=True)
class Block:
    """Some rows: their leading cells, their places in the file, and their numbers.

    `values` is int8 if all are single digits, or else float64 with NaN where one is missing.
    """

    labels: list[list[str]]
    row_numbers: list[int]
    values: Array


def open_matrix(source: TableSource, reading: Reading, keys: Collection[str] = ()) -> Sheet:
    keys = {*keys, *ID_HEADINGS}
    return open_sheet(source.path, source, keys=keys, max_bytes=MAX_MATRIX_BYTES, name=reading.name)


def select_columns(sheet: Sheet, columns: Sequence[int]) -> Sheet:
    """The sheet with only these columns, in this order."""
    if list(columns) == list(range(sheet.named_width)):
        return sheet

    def blocks() -> Iterator[bytes]:
        # Empty lines stand in for the rows that are skipped, so that the others keep their numbers.
        text, following = io.StringIO(), sheet.first_row
        writer = csv.writer(text, delimiter=sheet.delimiter, lineterminator="\n")
        for number, cells in split_rows(sheet):
            text.write("\n" * (number - following))
            writer.writerow([cells[column].replace("\n", " ") for column in columns])
            following = number + 1
            if text.tell() > CHUNK_BYTES:
                yield text.getvalue().encode()
                text.truncate(text.seek(0))
        yield text.getvalue().encode()

    return replace(sheet, headings=[sheet.headings[column] for column in columns], blocks=blocks())


def annotation_columns(sheet: Sheet, words: Collection[str] = ()) -> list[int]:
    """Where features are rows, the columns that are no sample: names, annotations and summaries."""

    def is_value(cell: str) -> bool:
        return (
            any(parse_number(cell, mark) is not None for mark in ".,") or value_key(cell) in words
        )

    def holds_text(column: int) -> bool:
        cells = (cells[column] for cells in sheet.preview if column < len(cells))
        values = (is_value(cell) for cell in cells if not is_missing(cell))
        return next(values, True) is False and not any(values)

    return [
        column
        for column, heading in enumerate(sheet.headings[: sheet.named_width])
        if heading_key(heading) in GENE_ANNOTATIONS or is_summary(heading) or holds_text(column)
    ]


def note_skipped(headings: Iterable[str], reading: Reading) -> None:
    """Of skipped columns, name those that the user may have meant as samples."""
    usual = {*GENE_ANNOTATIONS, *FEATURE_HEADINGS, *ROW_NUMBER_HEADINGS}
    if others := [heading for heading in headings if heading_key(heading) not in usual]:
        reading.note(f"These columns are skipped as text or summaries: {some(others, 20)}.")


def find_patients(
    sheet: Sheet, reading: Reading, are_features: Callable[[Sequence[str]], bool] | None = None
) -> str:
    """Whether patients are `rows` or `columns`, by the strongest evidence that there is."""
    keys = [heading_key(heading) for heading in sheet.headings]
    names = {"rows": [cells[0] for cells in sheet.preview], "columns": sheet.headings[1:]}
    known = {way: list(filter(reading.ids.is_known, own)) for way, own in names.items()}
    opposite = {"rows": "columns", "columns": "rows"}

    def are_named_as_features(own: Sequence[str]) -> bool:
        is_usual = 2 * sum(_FEATURE_NAME.fullmatch(name) is not None for name in own) > len(own)
        return is_usual or bool(are_features and are_features(own))

    plain = {way for way, own in known.items() if not all(map(str.isdecimal, own))}
    plain |= {opposite[way] for way, own in names.items() if are_named_as_features(own)}
    plain |= {"columns"} if keys[0] in FEATURE_HEADINGS and keys[0] != "name" else set()
    evidence = (
        plain,
        {"rows"} if keys[0] in PATIENT_HEADINGS or set(keys[1:]) & set(ID_HEADINGS) else set(),
        # Features are numbered too, so numbers can match by chance.
        {way for way, own in known.items() if own},
        {"rows"} if keys[0] in ID_HEADINGS else {"columns"} if keys[0] == "name" else set(),
    )
    if len(ways := next(filter(None, evidence), set())) == 1:
        return ways.pop()
    raise MmsubError(
        f"{sheet.origin} does not show where its patients are. Add `patients_in: rows` if they are "
        f"{some(names['rows'], 3)}, or `patients_in: columns` if they are "
        f"{some(names['columns'], 3)}, beside its path in the data file."
    )


def patients_of(
    names: Sequence[str], origin: str, reading: Reading, *, is_sample: bool = True
) -> dict[str, list[int]]:
    """The positions in `names` of each wanted patient."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if is_summary(name):
            continue
        check_id(name, f"{origin}: sample {position + 1}")
        patient = reading.patient_of(name, is_sample=is_sample)
        if not is_sample and patient and reading.ids.register.lacks_primary(patient):
            reading.left_out.add(name)
        elif patient is not None and reading.wants(patient):
            positions.setdefault(patient, []).append(position)
    return positions


def disagreement(origin: str, patient: str, names: Sequence[str]) -> str:
    return (
        f"{origin}: patient {patient} appears as {' and '.join(map(repr, names))}, with different "
        "values. Remove all but one, or list the others under patient_ids.ignore."
    )


def read_blocks(
    sheet: Sheet,
    label_columns: int,
    *,
    decimal: str | None,
    skip_rows: int = 0,
    skip_totals: bool = True,
    words: Mapping[str, float] | None = None,
) -> Iterator[Block]:
    """Read a sheet whose first `label_columns` columns are text, and whose others are numbers.

    `words` stand for numbers, by their `value_key`.
    """
    delimiter = sheet.delimiter.encode()
    headings = sheet.headings[label_columns : sheet.named_width]
    if not headings:
        raise MmsubError(
            f"{sheet.origin} has no column of values. Check that it is the right file."
        )
    parser = NumberParser(sheet, headings, decimal, words or {})
    number = sheet.first_row - 1
    with progress(f"Reading {sheet.origin}") as advance:
        for text in limited_blocks(sheet):
            labels, numbers, rests = [], [], []
            # On long lines this is four times as fast as `split`.
            for ended in io.BytesIO(text):
                line, number = ended.removesuffix(b"\n"), number + 1
                if not line.strip(b' "' + delimiter):
                    continue
                cells, rest = _split_labels(line, delimiter, label_columns)
                if skip_rows:
                    skip_rows -= 1
                elif (
                    skip_totals and is_summary(cells[0]) and cells[0] != _GENE_LIKE_A_SUMMARY
                ) or (rest is None and cells[0][:1] in ("#", "`")):
                    continue
                elif rest is None:
                    raise MmsubError(parser.wrong_width(number, 0))
                else:
                    labels.append(cells)
                    numbers.append(number)
                    rests.append(rest)
            if rests:
                yield Block(labels, numbers, parser.parse(rests, numbers))
                advance(len(rests))


def _split_labels(line: bytes, delimiter: bytes, count: int) -> tuple[list[str], bytes | None]:
    cells = []
    start = 0
    for _ in range(count):
        end = line.find(delimiter, start)
        if line.startswith(b'"', start):
            while end >= 0 and line.count(b'"', start, end) % 2:
                end = line.find(delimiter, end + 1)
        cell = line[start : None if end < 0 else end].decode().strip()
        cells.append(clean(cell[1:-1].replace('""', '"') if cell.startswith('"') else cell))
        if end < 0:
            return cells, None
        start = end + 1
    return cells, line[start:]
