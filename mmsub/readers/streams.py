"""Any table file as a stream of UTF-8 text, within the limits on size."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path

from mmsub.errors import MmsubError
from mmsub.readers import _typed
from mmsub.readers._limits import ANY_EXPANSION_BYTES, check_expansion, check_size

CHUNK_BYTES = 4 << 20
_DEFLATE_MAX_EXPANSION = 1032
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]

_NOT_TABLES = {
    b"version https://git-lfs": "a Git LFS pointer, not the table. Run `git lfs pull`.",
    b"\xd0\xcf\x11\xe0": "an old (.xls) or password-protected workbook. Save it as .xlsx or CSV.",
    b"%PDF": "a PDF. Export the table as CSV.",
    b"<!doctype": "a web page, not a table. Download the file again.",
    b"<html": "a web page, not a table. Download the file again.",
    b"\x89HDF": "an HDF5 file. Export the table as CSV or Parquet.",
    b"\xfd7zXZ": "compressed with xz. Unpack it.",
    b"BZh9": "compressed with bzip2. Unpack it.",
}


def file_chunks(path: Path, *, sheet: str | None, max_bytes: int) -> Iterator[bytes]:
    """Delimited text, whatever the format. The first bytes tell the format, not the name."""
    try:
        with path.open("rb") as file:
            start = file.peek(64)
            for magic, what in _NOT_TABLES.items():
                if start.lower().startswith(magic.lower()):
                    raise MmsubError(f"{path} is {what}")
            if start.startswith(b"PK\x03\x04"):
                chunks = _typed.workbook_chunks(file, path, sheet=sheet, max_bytes=max_bytes)
            elif start.startswith(b"PAR1"):
                chunks = _typed.parquet_chunks(path, max_bytes=max_bytes)
            elif start.startswith(b"\x1f\x8b"):
                chunks = _as_utf8(unpacked(file, path, max_bytes), path)
            else:
                check_size(os.fstat(file.fileno()).st_size, max_bytes, path)
                chunks = _as_utf8(iter(lambda: file.read(CHUNK_BYTES), b""), path)
            total = 0
            for chunk in chunks:
                total += len(chunk)
                check_size(total, max_bytes, path)
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise MmsubError(f"{path} is a cut-off or damaged gzip file. Copy it again.") from None
    except OSError as error:
        raise MmsubError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from None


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

        chunks = iter(read, b"")
        # Reading ahead refuses a bad file before any time is spent on its rows.
        yield from list(islice(chunks, 2 * ANY_EXPANSION_BYTES // CHUNK_BYTES))
        yield from chunks


def _as_utf8(chunks: Iterator[bytes], path: Path) -> Iterator[bytes]:
    from charset_normalizer import from_bytes

    first = next(chunks, b"")
    # A full chunk may end inside a character.
    sample = first if len(first) < CHUNK_BYTES else first[: first.rfind(b"\n") + 2 & ~1]
    # Left to judge how much it reads like prose, the library takes UTF-8 numbers for Windows-1252.
    text = from_bytes(
        sample, steps=1, chunk_size=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    not_text = MmsubError(
        f"{path} is not text in UTF-8, UTF-16 or Windows-1252, nor Excel or Parquet. "
        "Unpack it if it is an archive, or save it as UTF-8 CSV."
    )
    if text is None:
        raise not_text
    decoder = codecs.getincrementaldecoder(text.encoding)()
    try:
        for chunk in chain([first], chunks):
            chunk = decoder.decode(chunk).removeprefix("\ufeff").encode()
            if b"\0" in chunk:
                raise not_text
            yield chunk
        decoder.decode(b"", final=True)
    except UnicodeError:
        raise not_text from None
