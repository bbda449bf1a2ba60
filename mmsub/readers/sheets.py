"""Finding a table's delimiter and header, below any titles and comments."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from mmsub.data import TableSource
from mmsub.errors import MmsubError
from mmsub.readers._typed import frame_chunks
from mmsub.readers.spelling import clean, heading_key
from mmsub.readers.streams import CHUNK_BYTES, file_chunks

MAX_LINE_BYTES = 16 << 20
MAX_LINES_ABOVE_HEADER = 100
_DELIMITERS = "\t;,|"
_ROWS_TO_JUDGE = 30
_BYTES_TO_JUDGE = 200_000


@dataclass(frozen=True)
class Sheet:
    """A table, opened as far as its header.

    Attributes:
        origin: What to call it in a message.
        above: The rows above the header, split into cells.
        first_row: The number, in the file, of the row after the header.
        preview: The first few rows after the header.
        blocks: All that follows the header, as UTF-8 in whole lines. It can be read once.
    """

    origin: str
    headings: list[str]
    delimiter: str
    above: list[list[str]]
    first_row: int
    preview: list[list[str]]
    blocks: Iterator[bytes]

    @property
    def named_width(self) -> int:
        """The number of columns, without the empty ones that spreadsheets leave at the right."""
        return max(column for column, heading in enumerate(self.headings) if heading) + 1


def open_sheet(
    path: Any, source: TableSource, *, keys: Collection[str], max_bytes: int, name: str = ""
) -> Sheet:
    """Open a file or a DataFrame. A row with a heading whose key is in `keys` is the header."""
    if isinstance(path, Path):
        origin, chunks = str(path), file_chunks(path, sheet=source.sheet, max_bytes=max_bytes)
    else:
        origin, chunks = f"The {name or 'given'} table", frame_chunks(path)
    blocks = _whole_lines(chunks, origin)
    start = next(blocks, b"")
    lines = [line.decode() for line in _first_lines(start)]
    if source.id_column:
        keys = {*keys, heading_key(source.id_column)}
    splits = {delimiter: _split(lines, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(splits, key=lambda delimiter: _fit(splits[delimiter], keys))
    rows = splits[delimiter]
    filled = [(end, cells) for end, cells in rows if any(cells)]
    if not filled:
        raise MmsubError(f"{origin} is empty. Export or copy it again.")
    end, headings = _find_header(filled, keys, origin)
    preview = [cells for row_end, cells in filled if row_end > end]
    if not preview:
        raise MmsubError(f"{origin} has a header but no rows. Export or copy it again.")
    # R writes no heading over its row names.
    if all(len(cells) == len(headings) + 1 for cells in preview) and any(c[-1] for c in preview):
        headings = ["", *headings]
    return Sheet(
        origin=origin,
        headings=headings,
        delimiter=delimiter,
        above=[cells for row_end, cells in filled if row_end < end],
        first_row=end + 1,
        preview=preview,
        blocks=chain([start.split(b"\n", end)[-1]], blocks),
    )


def _whole_lines(chunks: Iterable[bytes], origin: str) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        # Holding back the last byte keeps a CR with its LF.
        if len(pending) >= CHUNK_BYTES:
            end = (pending.rfind(b"\n") + 1) or (pending.rfind(b"\r", 0, -1) + 1)
            if end:
                yield _unix_lines(bytes(memoryview(pending)[:end]))
                del pending[:end]
        if len(pending) > MAX_LINE_BYTES:
            raise MmsubError(
                f"{origin} has a line past the limit of {MAX_LINE_BYTES >> 20} MB. "
                "Check that it is a table."
            )
    if pending:
        yield _unix_lines(bytes(pending).removesuffix(b"\x1a"))


def _unix_lines(text: bytes) -> bytes:
    if b"\r" not in text:
        return text
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _first_lines(block: bytes) -> Iterator[bytes]:
    size = 0
    most = MAX_LINES_ABOVE_HEADER + _ROWS_TO_JUDGE
    for number, line in enumerate(block.split(b"\n", most)[:most]):
        yield line + b"\n"
        size += len(line)
        if size > _BYTES_TO_JUDGE and number >= 10:
            return


def _split(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row's last line number and its cells. A quote in a comment opens nothing."""
    lines = [line.replace('"', "") if line.startswith("#") else line for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):  # the wrong delimiter makes a wide row one oversized cell
        for cells in reader:
            rows.append((reader.line_num, [cell.strip() for cell in cells]))
    return rows


def _has_key(cells: list[str], keys: Collection[str]) -> bool:
    filled = [cell for cell in cells[:500] if cell]
    return len(filled) > 1 and any(heading_key(cell) in keys for cell in filled)


def _fit(rows: list[tuple[int, list[str]]], keys: Collection[str]) -> tuple[bool, int]:
    """The right delimiter uncovers a known heading, and gives most rows the same width."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return any(_has_key(cells, keys) for _, cells in rows), max(widths.values(), default=0)


def _find_header(
    rows: list[tuple[int, list[str]]], keys: Collection[str], origin: str
) -> tuple[int, list[str]]:
    start = next((n for n, (_, cells) in enumerate(rows) if not cells[0].startswith("#")), 0)
    widest = max(sum(map(bool, cells)) for _, cells in rows[start:])
    if widest < 2:
        raise MmsubError(
            f"{origin} has only one column. Separate the columns by commas, semicolons or tabs."
        )
    # A header fills every column, bar perhaps the corner. A title does not.
    full = (
        n for n in range(start, len(rows)) if sum(map(bool, rows[n][1][1:])) >= max(1, widest - 2)
    )
    first_full = next(full)
    keyed = [n for n in range(len(rows)) if _has_key(rows[n][1], keys)]
    # The last comment may be the header itself, as in "#patient<tab>age".
    candidates = [n for n in keyed if start <= n <= first_full + 3]
    candidates.sort(key=lambda n: -sum(map(bool, rows[n][1][1:])))
    if not candidates and start - 1 in keyed:
        candidates = [start - 1]
    end, cells = rows[candidates[0] if candidates else first_full]
    return end, [clean(cell) for cell in cells]
