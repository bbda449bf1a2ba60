"""Any table file or DataFrame as a stream of UTF-8 text, within the limits on size."""

import csv
import datetime
import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from mmsub._util.errors import MmsubError

if TYPE_CHECKING:
    import pandas as pd

# Real copy-number calls shrink about 100 times.
MAX_EXPANSION = 400
ANY_EXPANSION_BYTES = 32 << 20
_BYTES_PER_CELL = 16
_CELLS_PER_BATCH = 4_000_000
# In a table of calls, the names of genes and any annotations lie within this many first columns.
_LEADING_COLUMNS = 16
# The text of each single digit, by index. That of a missing value is at 10.
_DIGIT_CELLS = np.array([f"\t{cell}" for cell in (*range(10), "", *range(-9, 0))], "S4")
CHUNK_BYTES = 4 << 20
_DEFLATE_MAX_EXPANSION = 1032
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_NOT_TABLES = {
    b"version https://git-lfs": "a Git LFS pointer, not the table. Run `git lfs pull`.",
    b"%PDF": "a PDF. Export the table as CSV.",
    b"<!doctype": "a web page, not a table. Download the file again.",
    b"<html": "a web page, not a table. Download the file again.",
    b"\x89HDF": "an HDF5 file. Export the table as CSV or Parquet.",
    b"\xfd7zXZ": "compressed with xz. Unpack it.",
    b"BZh9": "compressed with bzip2. Unpack it.",
}


def check_size(size: int, max_bytes: int, origin: object) -> None:
    if size > max_bytes:
        raise MmsubError(
            f"{origin} expands past the limit of {max_bytes >> 20:,} MB for such a table. "
            "Keep only the rows and columns that the study needs."
        )


def check_expansion(size: int, packed_size: int, origin: object) -> None:
    if size > max(ANY_EXPANSION_BYTES, MAX_EXPANSION * packed_size):
        raise MmsubError(
            f"{origin} expands past the limit of {MAX_EXPANSION} times its size. "
            "If it really is a table, save it as plain CSV."
        )


def _workbook_chunks(
    file: IO[bytes], path: Path, *, sheet: str | None, max_bytes: int
) -> Iterator[bytes]:
    from mmsub.readers.workbooks import workbook_rows

    if zipfile.is_zipfile(file):
        with suppress(zipfile.BadZipFile):  # `workbook_rows` names a damaged file
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            # XML is slow to read, so a workbook may have less of it than a text file has text.
            check_size(size, max_bytes // 2, path)
            check_expansion(size, path.stat().st_size, path)
    check_size(path.stat().st_size, max_bytes, path)
    for row in workbook_rows(file, path, sheet=sheet, max_cells=max_bytes // _BYTES_PER_CELL):
        yield _line(map(_as_text, row))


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


def frame_chunks(frame: pd.DataFrame) -> Iterator[bytes]:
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
    """Arrow takes several times as long as NumPy to write a wide table of single digits."""
    columns = range(batch.num_columns)
    if len(columns) > 4 * _LEADING_COLUMNS:
        starts = _arrow_text(batch.select(columns[:_LEADING_COLUMNS])).split(b"\n")[:-1]
        ends = _digit_lines(batch.select(columns[_LEADING_COLUMNS:]))
        # A name that holds a line break would make more starts than rows.
        if len(starts) == len(ends):
            return b"".join(start + end + b"\n" for start, end in zip(starts, ends, strict=True))
    return _arrow_text(batch)


def _digit_lines(batch: Any) -> list[bytes]:
    """The text of each row, or of none unless every cell is a single digit or missing."""
    import pyarrow as pa

    try:
        values = batch.to_tensor(null_to_nan=True).to_numpy()
    except pa.ArrowTypeError, pa.ArrowNotImplementedError:
        return []
    missing = np.isnan(values)
    codes = np.where(missing, 10, values.clip(-9, 9)).astype(np.int8)
    if not ((codes == values) | missing).all():
        return []
    return [_DIGIT_CELLS.take(row).tobytes().translate(None, b"\0") for row in codes]


def _arrow_text(batch: Any) -> bytes:
    import pyarrow.csv

    text = io.BytesIO()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    pyarrow.csv.write_csv(batch, text, options)
    return text.getvalue()


def file_chunks(path: Path, *, sheet: str | None, max_bytes: int) -> Iterator[bytes]:
    """Delimited text, whatever the format. The first bytes tell the format, not the name."""
    try:
        with path.open("rb") as file:
            start = file.peek(64)
            for magic, what in _NOT_TABLES.items():
                if start.lower().startswith(magic.lower()):
                    raise MmsubError(f"{path} is {what}")
            if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                chunks = _workbook_chunks(file, path, sheet=sheet, max_bytes=max_bytes)
            elif start.startswith(b"PAR1"):
                chunks = parquet_chunks(path, max_bytes=max_bytes)
            elif start.startswith(b"\x1f\x8b"):
                # A file that is cut off or too large is refused before any slow parsing.
                content = list(_within(unpacked(file, path, max_bytes), max_bytes, path))
                chunks = _as_utf8(content, path, max_bytes)
            else:
                check_size(os.fstat(file.fileno()).st_size, max_bytes, path)
                chunks = _as_utf8(iter(lambda: file.read(CHUNK_BYTES), b""), path, max_bytes)
            yield from _within(chunks, max_bytes, path)
    except EOFError, zlib.error, gzip.BadGzipFile:
        raise MmsubError(f"{path} is a cut-off or damaged gzip file. Copy it again.") from None
    except OSError as error:
        raise MmsubError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from None


def _within(chunks: Iterable[bytes], max_bytes: int, path: Path) -> Iterator[bytes]:
    total = 0
    for chunk in chunks:
        total += len(chunk)
        check_size(total, max_bytes, path)
        yield chunk


def unpacked(file: BufferedReader, path: Path, max_bytes: int) -> Iterator[bytes]:
    # A whole gzip file ends with its unpacked size. A cut-off one ends with any four bytes.
    packed = file.seek(-4, os.SEEK_END)
    stated = int.from_bytes(file.read(), "little")
    if max_bytes < stated <= packed * _DEFLATE_MAX_EXPANSION:
        raise MmsubError(
            f"{path} expands past the limit of {max_bytes >> 20:,} MB, or is cut off. "
            "Check it with `gzip -t`, and keep only the rows and columns that the study needs."
        )
    file.seek(0)
    with gzip.open(file) as content:

        def read() -> bytes:
            chunk = content.read(CHUNK_BYTES)
            check_expansion(content.tell(), file.tell(), path)
            return chunk

        yield from iter(read, b"")


def _as_utf8(chunks: Iterable[bytes], path: Path, max_bytes: int) -> Iterator[bytes]:
    """ASCII passes as it comes. From the first other byte, the rest of the file is judged whole."""
    chunks, lines = _within(chunks, max_bytes, path), 0
    for chunk in chunks:
        if not chunk.isascii() or b"\0" in chunk:
            # Empty lines stand in for what has passed, so that an error can name its line.
            text = _decoded(b"".join([b"\n" * lines, chunk, *chunks]), path)
            for start in range(lines, len(text), CHUNK_BYTES):
                yield text[start : start + CHUNK_BYTES].encode()
            return
        lines += count_lines(chunk)
        yield chunk


def count_lines(text: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


def _decoded(content: bytes, path: Path) -> str:
    from charset_normalizer import from_bytes

    # Left to judge how much it reads like prose, the library takes UTF-8 numbers for Windows-1252.
    match = from_bytes(
        content, steps=1, chunk_size=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match).removeprefix("\ufeff")):
        raise MmsubError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252, nor Excel or Parquet. "
            "Unpack it if it is an archive, or save it as UTF-8 CSV."
        )
    # Otherwise one row in Windows-1252 would garble the accents of all the others.
    if match.encoding == "cp1252" and (garbled := _UTF8_LETTER.search(content)):
        line = content.count(b"\n", 0, garbled.start()) + 1
        raise MmsubError(
            f"{path} mixes two encodings: line {line} is UTF-8, and another is not. "
            "Export all of it as UTF-8."
        )
    return text
