"""From text to rows: the delimiter, the header, and each row's cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub.readers.sources import TableSource
from mmsub.readers.spelling import clean, heading_key, is_missing
from mmsub.readers.streams import CHUNK_BYTES, count_lines, file_chunks, frame_chunks

MAX_LINE_BYTES = 16 << 20
MAX_LINES_ABOVE_HEADER = 100
MAX_ROWS = 1_100_000
_DELIMITERS = "\t;,|"
_ROWS_TO_JUDGE = 30
_BYTES_TO_JUDGE = 200_000
_QUOTED = re.compile(r'"[^"]*"')
_UNIT = re.compile(r"[(\[].+[)\]]|%|(in )?(years|yrs|months|weeks|days|mm|cm|kg)", re.IGNORECASE)


class NoRowsError(MmsubError):
    """A header with nothing under it, which is an answer in a list of mutations."""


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
    splits = {delimiter: _split(lines, delimiter) for delimiter in _delimiters(lines)}
    delimiter = max(splits, key=lambda delimiter: _fit(splits[delimiter], keys))
    rows = splits[delimiter]
    filled = [(end, cells) for end, cells in rows if any(cells)]
    if not filled:
        raise MmsubError(f"{origin} is empty. Export or copy it again.")
    end, headings = _find_header(filled, keys, origin)
    above = [cells for row_end, cells in filled if row_end < end]
    below = [(row_end, cells) for row_end, cells in filled if row_end > end]
    preview = [cells for _, cells in below]
    if _continues_header(headings, preview):
        headings, end = _joined(headings, preview.pop(0), ()), below[0][0]
    elif above and _groups_header(above[-1], headings):
        headings = _joined(above[-1], headings, keys)
    if not preview:
        raise NoRowsError(f"{origin} has a header but no rows. Export or copy it again.")
    # R writes no heading over its row names. One row's spare cell must not shift all the others.
    is_wider = all(len(cells) == len(headings) + 1 for cells in preview)
    if is_wider and 2 * sum(bool(cells[-1]) for cells in preview) >= len(preview):
        headings = ["", *headings]
    return Sheet(
        origin=origin,
        headings=headings,
        delimiter=delimiter,
        above=above,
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


def _delimiters(lines: list[str]) -> str:
    """Spaces part the cells only where nothing else does, as in R's `write.table`."""
    text = _QUOTED.sub("", "".join(line for line in lines if not line.startswith("#")))
    return _DELIMITERS if any(delimiter in text for delimiter in _DELIMITERS) else "\t "


def _split(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row's last line number and its cells. A quote in a comment opens nothing."""
    lines = [line.replace('"', "") if line.startswith("#") else line for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):  # the wrong delimiter makes a wide row one oversized cell
        for cells in reader:
            rows.append((reader.line_num, [cell.strip() for cell in cells]))
    return rows


def _known(cells: list[str], keys: Collection[str]) -> int:
    """How many known headings a row has, if it could be a header."""
    filled = [cell for cell in cells[:500] if cell]
    return sum(heading_key(cell) in keys for cell in filled) if len(filled) > 1 else 0


def _fit(rows: list[tuple[int, list[str]]], keys: Collection[str]) -> tuple[bool, int]:
    """The right delimiter uncovers a known heading, and gives most rows the same width."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return any(_known(cells, keys) for _, cells in rows), max(widths.values(), default=0)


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
    keyed = [n for n in range(len(rows)) if _known(rows[n][1], keys)]
    # The last comment may be the header itself, as in "#patient<tab>age".
    candidates = [n for n in keyed if start <= n <= first_full + 3]
    candidates.sort(key=lambda n: (-_known(rows[n][1], keys), -sum(map(bool, rows[n][1][1:]))))
    if not candidates and start - 1 in keyed:
        candidates = [start - 1]
    end, cells = rows[candidates[0] if candidates else first_full]
    return end, [clean(cell) for cell in cells]


def _repeats(headings: list[str]) -> set[str]:
    return {heading for heading, times in Counter(headings).items() if heading and times > 1}


def _adds_nothing(cell: str, heading: str) -> bool:
    return is_missing(cell) or cell == heading or heading.endswith((f" {cell}", f"({cell})"))


def _continues_header(headings: list[str], rows: list[list[str]]) -> bool:
    """True if the first of `rows` holds subheadings or units, and not a patient without an ID."""
    if len(rows) < 2 or len(rows[0]) > len(headings) or rows[0][0] not in ("", headings[0]):
        return False
    second = {at: cell for at, cell in enumerate(rows[0]) if not _adds_nothing(cell, headings[at])}
    if not headings[0] or any(cell[0].isdigit() for cell in second.values()):
        return False
    values = {(at, cell.casefold()) for cells in rows[1:] for at, cell in enumerate(cells)}
    if any((at, cell.casefold()) in values for at, cell in second.items()):
        return False
    shared = {"", *_repeats(headings)}
    spans = any(headings[at] in shared for at in second)
    return spans or all(_UNIT.fullmatch(cell) for cell in second.values())


def _groups_header(upper: list[str], headings: list[str]) -> bool:
    """True if `upper` tells repeated headings apart, as ER and PR do over two of `Status`."""
    if len(upper) != len(headings) or upper[0].startswith("#") or not _repeats(headings):
        return False
    return not _repeats(_joined(upper, headings, ()))


def _joined(upper: list[str], lower: list[str], complete: Collection[str]) -> list[str]:
    """A heading of `upper` spans the gap to its right. Keys in `complete` need nothing from it."""
    spans: Iterator[str] = accumulate(upper, lambda left, cell: cell or left)
    repeated = _repeats(lower)
    headings = []
    for own, span, cell in zip(upper, spans, chain(lower, [""] * len(upper)), strict=False):
        if _adds_nothing(cell, own):
            headings.append(own)
        elif heading_key(cell) in complete and cell not in repeated:
            headings.append(cell)
        else:
            headings.append(f"{span} {cell}")
    return [clean(heading) for heading in headings]


def limited_blocks(sheet: Sheet, max_rows: int = MAX_ROWS) -> Iterator[bytes]:
    rows = 0
    for block in filter(None, sheet.blocks):
        rows += count_lines(block)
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
