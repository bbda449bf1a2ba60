"""Reading a user's table as text, cell by cell. For a large table of numbers, see `matrices`."""

import csv
import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsub.data import TableSource
from mmsub.errors import MmsubError
from mmsub.readers.sheets import Sheet, open_sheet
from mmsub.readers.spelling import clean, heading_key

if TYPE_CHECKING:
    import pandas as pd

MAX_TABLE_BYTES = 256 << 20
MAX_TABLE_CELLS = 50_000_000
MAX_ROWS = 1_100_000

# Keys of headings, the most telling first.
PATIENT_HEADINGS = (
    *("patientid", "patientidentifier", "bcrpatientbarcode", "patientbarcode", "casesubmitterid"),
    *("casessubmitterid", "submitterid", "patient", "caseid", "subjectid", "participantid"),
    *("patientno", "patientnumber", "patid", "subject", "participant", "case", "pid", "mrn"),
)
SAMPLE_HEADINGS = (
    *("sampleid", "sampleidentifier", "tumorsamplebarcode", "samplebarcode", "sample"),
    *("samplename", "slideid", "slide", "filename", "barcode"),
)
ID_HEADINGS = (*PATIENT_HEADINGS, *SAMPLE_HEADINGS, "id")
ROW_NUMBER_HEADINGS = ("", "unnamed0", "index", "row")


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

    def where(self, row: int, column: int) -> str:
        return f"{self.origin}, row {self.row_numbers[row]}, column {self.headings[column]!r}"

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns = {column: self.column(column) for column in range(len(self.headings))}
        return pd.DataFrame(columns).set_axis(self.headings, axis="columns")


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
        rows.append(cells)
        numbers.append(number)
    return Table(sheet.origin, sheet.headings, sheet.delimiter, rows, numbers)


def limited_blocks(sheet: Sheet, max_rows: int = MAX_ROWS) -> Iterator[bytes]:
    rows = 0
    for block in filter(None, sheet.blocks):
        rows += block.count(b"\n")
        if rows > max_rows:
            raise MmsubError(
                f"{sheet.origin} is past the limit of {max_rows:,} rows for such a table. "
                "Keep only what the study needs."
            )
        yield block


def split_rows(sheet: Sheet, max_rows: int = MAX_ROWS) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each row that holds anything, as wide as the header."""
    line = ""

    def lines() -> Iterator[str]:
        nonlocal line
        for block in limited_blocks(sheet, max_rows):
            for line in io.StringIO(block.decode()):  # noqa: UP028
                yield line

    width, named = len(sheet.headings), sheet.named_width
    short, keeps_empty_ends = "", False
    reader = csv.reader(lines(), delimiter=sheet.delimiter, skipinitialspace=True)
    number = sheet.first_row
    try:
        for cells in reader:
            where = f"{sheet.origin}, row {number}"
            following = sheet.first_row + reader.line_num
            if following > number + 1:
                _check_quotes(cells, sheet, where)
            if "".join(cells[width:]).strip():
                raise MmsubError(
                    f"{where} has {len(cells)} cells under {width} headings. Put quotes round a "
                    f"value that holds {sheet.delimiter!r}, or add the missing heading."
                )
            if 1 < len(cells) < named and not line.endswith("\n"):
                raise MmsubError(f"{where} stops short, so the file is cut off. Copy it again.")
            if 1 < len(cells) < named:
                short = short or f"{where} has {len(cells)} cells under {named} headings."
            elif len(cells) >= named and not cells[named - 1] and cells[0] and any(cells[1:]):
                keeps_empty_ends = True
            # Some programs drop the empty cells that end a row. Otherwise values may have shifted.
            if short and keeps_empty_ends:
                raise MmsubError(f"{short} Add the missing cell, even if it is empty.")
            is_header = cells[:1] == sheet.headings[:1] and cells[:width] == sheet.headings
            if "".join(cells).strip() and not is_header:
                yield number, cells[:width] + [""] * (width - len(cells))
            number = following
    except csv.Error:
        raise MmsubError(_open_quote(f"{sheet.origin}, row {number}")) from None


def _check_quotes(cells: list[str], sheet: Sheet, where: str) -> None:
    """A cell may hold several lines, but not whole rows: a stray quote has swallowed those."""
    for cell in cells:
        if "\n" in cell and cell.count(sheet.delimiter) >= len(sheet.headings) - 1:
            raise MmsubError(_open_quote(where))


def _open_quote(where: str) -> str:
    return f'{where} opens a quote (") that it does not close. Close or remove it.'
