"""Taking a study's tables out of its archive."""

import gzip
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from io import BufferedReader, RawIOBase
from pathlib import Path, PurePosixPath
from typing import Any

from mmsub.errors import MmsubError
from mmsub.files import replacing
from mmsub.readers.matrices import MAX_MATRIX_BYTES
from mmsub.readers.streams import CHUNK_BYTES, unpacked

PATIENTS = "data_clinical_patient.txt"
SAMPLES = "data_clinical_sample.txt"
CALLS = "data_cna.txt"
MAX_ARCHIVE_BYTES = 64 << 30
MAX_MEMBERS = 10_000

# Files are written under these names only, so no name in an archive can lead elsewhere.
_KEPT = {name.lower(): name for name in (PATIENTS, SAMPLES, CALLS, "meta_study.txt", "LICENSE")}


def unpack(archive: Path, folder: Path) -> None:
    """Fill `folder`, but only if the whole archive passes its checksum."""
    try:
        with archive.open("rb") as file, replacing(folder) as temporary:
            temporary.mkdir()
            stream = BufferedReader(_Stream(unpacked(file, archive, MAX_ARCHIVE_BYTES)))
            with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as members:
                _take(members, temporary, archive)
            # gzip's checksum follows the last member.
            while stream.read(CHUNK_BYTES):
                pass
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        archive.unlink()
        raise MmsubError(
            f"{archive} was damaged or no archive ({error}), and is deleted. Run the command again."
        ) from None


def _take(members: tarfile.TarFile, folder: Path, archive: Path) -> None:
    for number, member in enumerate(members):
        path = PurePosixPath(member.name)
        name = _KEPT.get(path.name.lower()) if len(path.parts) <= 2 else None
        if number >= MAX_MEMBERS or (name and member.size > MAX_MATRIX_BYTES):
            raise MmsubError(
                f"{archive} expands past the limit of {MAX_MEMBERS:,} files, or of "
                f"{MAX_MATRIX_BYTES >> 30} GB for a table. Check --url."
            )
        if name and member.isfile() and (content := members.extractfile(member)):
            with (folder / name).open("wb") as file:
                shutil.copyfileobj(content, file)
    if not ((folder / PATIENTS).exists() or (folder / SAMPLES).exists()):
        raise MmsubError(f"{archive} has no {PATIENTS}. Choose a study with clinical data.")


class _Stream(RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
