"""Workbooks, Parquet files and DataFrames, written out as text so that one reader serves all."""

import csv
import datetime
import io
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from mmsub.errors import MmsubError
from mmsub.readers._limits import check_expansion, check_size
from mmsub.readers.spelling import heading_key, some

if TYPE_CHECKING:
    import pandas as pd

MAX_SHEET_ROWS = 1 << 20
_CELLS_PER_BATCH = 4_000_000


def workbook_chunks(
    file: IO[bytes], path: Path, *, sheet: str | None, max_bytes: int
) -> Iterator[bytes]:
    import openpyxl

    try:
        sizes = [member.file_size for member in zipfile.ZipFile(file).infolist()]
        # XML is slow to read, so a workbook may have less of it than a text file has text.
        check_size(sum(sizes), max_bytes // 2, path)
        check_expansion(sum(sizes), path.stat().st_size, path)
        with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        chosen = _choose_sheet(book.worksheets, sheet, path)
        chosen.reset_dimensions()  # some programs state them wrongly
        for number, row in enumerate(chosen.iter_rows()):
            if number > MAX_SHEET_ROWS:
                raise ValueError("too many rows")
            yield _line(map(_as_shown, row))
    except MmsubError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged file raises inside it
        raise MmsubError(
            f"{path} is a zip archive or a damaged workbook ({error}). "
            "Unpack it, or save it again as .xlsx or CSV."
        ) from None


def _choose_sheet(sheets: list[Any], name: str | None, path: Path) -> Any:
    if name is None:
        found = [s for s in sheets if any(map(any, s.iter_rows(max_row=100, values_only=True)))]
        found = found or sheets[:1]
    else:
        found = [s for s in sheets if s.title == name]
        found = found or [s for s in sheets if heading_key(s.title) == heading_key(name)]
    if len(found) != 1:
        cause = "has several sheets" if name is None else f"has no sheet {name!r}"
        raise MmsubError(
            f"{path} {cause}. Add `sheet:` to the data file, or --sheet to `mmsub init`, with one "
            f"of {some((s.title for s in sheets), 20)}."
        )
    return found[0]


def _as_shown(cell: Any) -> str:
    """A percentage and an ID with leading zeros are numbers with a format."""
    if type(cell.value) in (int, float):
        shown_as = cell.number_format or ""
        if shown_as.endswith("%"):
            return f"{cell.value * 100:.12g}%"
        if not shown_as.strip("0"):
            return _as_text(cell.value).zfill(len(shown_as))
    return _as_text(cell.value)


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _line(cells: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, delimiter="\t").writerow(cells)
    return line.getvalue().encode()


def parquet_chunks(path: Path, *, max_bytes: int) -> Iterator[bytes]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path)
        columns, groups = file.metadata.num_columns, range(file.metadata.num_row_groups)
        stored = sum(file.metadata.row_group(group).total_byte_size for group in groups)
        check_size(max(stored // 4, 2 * file.metadata.num_rows * columns), max_bytes, path)
        # pandas stores a frame's index after its columns.
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        names = sorted(file.schema_arrow.names, key=lambda name: name not in index)
        yield _line("" if name.startswith("__index_level_") else name for name in names)
        for batch in file.iter_batches(max(1, _CELLS_PER_BATCH // max(1, columns))):
            yield _batch_text(batch.select(names))
    except (pa.ArrowException, KeyError) as error:
        raise MmsubError(
            f"{path} is a cut-off Parquet file, or not a flat table ({error}). Write it again."
        ) from None


def frame_chunks(frame: "pd.DataFrame") -> Iterator[bytes]:
    import pyarrow as pa

    headings = [_as_text(heading) for heading in frame.columns]
    columns = [column for _, column in frame.items()]
    if frame.index.name is not None or frame.index.dtype.kind not in "iu":
        headings.insert(0, _as_text(frame.index.name))
        columns.insert(0, frame.index.to_series())
    yield _line(headings)
    arrays = [
        pa.array(column)
        if column.dtype.kind in "iuf"
        else pa.array(map(_as_text, column.astype(object).where(column.notna(), None)), pa.string())
        for column in columns
    ]
    table = pa.Table.from_arrays(arrays, names=headings)
    yield from map(_batch_text, table.to_batches(max(1, _CELLS_PER_BATCH // max(1, len(arrays)))))


def _batch_text(batch: Any) -> bytes:
    import pyarrow.csv

    text = io.BytesIO()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    pyarrow.csv.write_csv(batch, text, options)
    return text.getvalue()
