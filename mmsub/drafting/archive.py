"""Unpacking a cBioPortal study's archive. Its `meta_*.txt` files say which file holds what."""

import gzip
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader, RawIOBase
from pathlib import Path, PurePosixPath
from typing import IO, Any

from mmsub._util.errors import MmsubError
from mmsub._util.files import replacing
from mmsub._util.progress import log, progress
from mmsub.readers.matrices import MAX_MATRIX_BYTES
from mmsub.readers.streams import CHUNK_BYTES, unpacked

MAX_ARCHIVE_BYTES = 64 << 30
MAX_MEMBERS = 10_000
_MAX_META_BYTES = 1 << 16
# Files are written under these names only, so no name in an archive can lead elsewhere.
PATIENTS = "data_clinical_patient.txt"
SAMPLES = "data_clinical_sample.txt"
CALLS = "data_cna.txt"
RATIOS = "data_log2_cna.txt"
SEGMENTS = {"hg19": "data_cna_hg19.seg", "hg38": "data_cna_hg38.seg"}
PANELS = "data_gene_panel_matrix.txt"
TERMS = ("LICENSE", "meta_study.txt")
# By `genetic_alteration_type`, `datatype` and, for segments, `reference_genome_id`.
_NAMES = {
    ("clinical", "patient_attributes", ""): PATIENTS,
    ("clinical", "sample_attributes", ""): SAMPLES,
    ("gene_panel_matrix", "gene_panel_matrix", ""): PANELS,
    ("copy_number_alteration", "discrete", ""): CALLS,
    ("copy_number_alteration", "discrete_long", ""): CALLS,
    ("copy_number_alteration", "log2-value", ""): RATIOS,
    **{("copy_number_alteration", "seg", build): name for build, name in SEGMENTS.items()},
}
_META = re.compile(r"(.*[_.-])?meta([_.-].*)?", re.IGNORECASE)


def unpack(archive: Path, folder: Path) -> None:
    """Fill `folder`, but only if the whole archive passes its checksum."""
    try:
        names = _choose(archive)
        with replacing(folder) as temporary:
            temporary.mkdir()
            for name, _, content in _members(archive):
                if name in names:
                    with (temporary / names.pop(name)).open("wb") as file:
                        shutil.copyfileobj(content, file)
                if not names:
                    break
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        archive.unlink()
        raise MmsubError(
            f"{archive} was damaged or no archive ({error}), and is deleted. Run the command again."
        ) from None


def _choose(archive: Path) -> dict[str, str]:
    """The members to keep, each with the name that it gets."""
    sizes: dict[str, int] = {}
    described: dict[str, str | None] = {}
    for name, size, content in _members(archive):
        sizes[name] = size
        if _META.fullmatch(name) and size <= _MAX_META_BYTES:
            lines = (line.partition(":") for line in content.read().decode("latin-1").splitlines())
            meta = {key.strip().lower(): value.strip().lower() for key, _, value in lines}
            kind = meta.get("genetic_alteration_type", ""), meta.get("datatype", "")
            build = meta.get("reference_genome_id", "") if kind[1] == "seg" else ""
            described[meta.get("data_filename", "").removeprefix("./")] = _NAMES.get((*kind, build))
    for name, role in described.items():
        if role and name not in sizes:
            log.warning("%s lacks %s, which one of its meta files names.", archive, name)
    # A usual name counts only where no meta file says otherwise.
    usual = {name.lower(): name for name in (PATIENTS, SAMPLES, CALLS, *TERMS)}
    roles = usual | dict.fromkeys(("license.txt", "license.md"), TERMS[0]) | described
    # Of several sets of calls, the largest has the most genes.
    ranked = sorted(sizes, key=lambda name: (name in described, sizes[name], name))
    chosen = {role: name for name in ranked if (role := roles.get(name))}
    if not {PATIENTS, SAMPLES} & chosen.keys():
        raise MmsubError(f"{archive} has no {PATIENTS}. Choose a study with clinical data.")
    if any(sizes[name] > MAX_MATRIX_BYTES for name in chosen.values()):
        raise MmsubError(
            f"{archive} expands past the limit of {MAX_MATRIX_BYTES >> 30} GB for a table. "
            "Check --url."
        )
    return {name: role for role, name in chosen.items()}


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """The name in small letters, the size and the content of each file of the study's folder."""
    with archive.open("rb") as file, progress(f"Reading {archive}, MB") as advance:
        stream = BufferedReader(_Stream(unpacked(file, archive, MAX_ARCHIVE_BYTES), advance))
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as members:
            for number, member in enumerate(members):
                if number >= MAX_MEMBERS:
                    raise MmsubError(
                        f"{archive} expands past the limit of {MAX_MEMBERS:,} files. Check --url."
                    )
                path = PurePosixPath(member.name)
                is_wanted = member.isfile() and len(path.parts) <= 2
                if is_wanted and (content := members.extractfile(member)):
                    yield path.name.lower(), member.size, content
        # gzip's checksum follows the last member.
        while stream.read(CHUNK_BYTES):
            pass


class _Stream(RawIOBase):
    def __init__(self, chunks: Iterator[bytes], advance: Callable[[int], None]) -> None:
        self._chunks, self._advance = chunks, advance
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._chunks, b""))
            self._advance(len(self._rest) >> 20)
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
