"""Large tables of numbers, read a block at a time."""

import csv
import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from mmsub.data import TableSource
from mmsub.errors import MmsubError
from mmsub.progress import progress
from mmsub.readers._number_rows import NumberParser
from mmsub.readers.reading import Reading
from mmsub.readers.records import check_id
from mmsub.readers.sheets import Sheet, open_sheet
from mmsub.readers.spelling import clean, is_summary
from mmsub.readers.streams import CHUNK_BYTES
from mmsub.readers.tables import ID_HEADINGS, limited_blocks, split_rows
from mmsub.types import Array

MAX_MATRIX_BYTES = 3 << 30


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
        if patient is not None and reading.wants(patient):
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
) -> Iterator[Block]:
    """Read a sheet whose first `label_columns` columns are text, and whose others are numbers."""
    delimiter = sheet.delimiter.encode()
    headings = sheet.headings[label_columns : sheet.named_width]
    if not headings:
        raise MmsubError(
            f"{sheet.origin} has no column of values. Check that it is the right file."
        )
    parser = NumberParser(sheet, headings, decimal)
    number = sheet.first_row - 1
    with progress(f"Reading {sheet.origin}") as advance:
        for text in limited_blocks(sheet):
            labels, numbers, rests = [], [], []
            for line in text.removesuffix(b"\n").split(b"\n"):
                number += 1
                if not line.strip(b' "' + delimiter):
                    continue
                cells, rest = _split_labels(line, delimiter, label_columns)
                if skip_rows:
                    skip_rows -= 1
                elif (skip_totals and is_summary(cells[0])) or (
                    rest is None and cells[0][:1] in ("#", "`")
                ):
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
