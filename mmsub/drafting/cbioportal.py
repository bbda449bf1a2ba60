"""Downloading a public cBioPortal study, and drafting its study file and data file."""

import gzip
import hashlib
import http.client
import re
import shutil
import tarfile
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from io import BufferedReader, RawIOBase
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, replacing, write_csv
from mmsub._util.progress import log, progress
from mmsub._version import __version__
from mmsub.drafting.draft import draft_paths, init, write_draft
from mmsub.readers.matrices import MAX_MATRIX_BYTES
from mmsub.readers.reading import Reading
from mmsub.readers.records import Records
from mmsub.readers.sources import RecordsSource
from mmsub.readers.streams import CHUNK_BYTES, unpacked
from mmsub.settings import read_yaml
from mmsub.study import load_study

MAX_DOWNLOAD_BYTES = 8 << 30
_TIMEOUT_SECONDS = 60
_FRUITLESS_ATTEMPTS = 3
_MEGABYTE = 1 << 20
PATIENTS = "data_clinical_patient.txt"
SAMPLES = "data_clinical_sample.txt"
CALLS = "data_cna.txt"
MAX_ARCHIVE_BYTES = 64 << 30
MAX_MEMBERS = 10_000
# Files are written under these names only, so no name in an archive can lead elsewhere.
_KEPT = {name.lower(): name for name in (PATIENTS, SAMPLES, CALLS, "meta_study.txt", "LICENSE")}
DATAHUB = "https://datahub.assets.cbioportal.org"
PAM50_COHORT = "tcga_brca"
# PanCancer Atlas has the PAM50 calls, but only the older release has ER, PR and HER2 status.
_ATLAS, _FIREHOSE = "brca_tcga_pan_can_atlas_2018", "brca_tcga"
_SITES, _SITE_COLUMN = "sites.csv", "barcode_site"


def download(url: str, path: Path) -> None:
    """Fetch `url` to `path`. An interrupted download goes on from its `.part` file."""
    if not url.startswith(("https://", "http://")):
        raise MmsubError(f"{url} is not a web address. Start --url with https://.")
    part, version = path.with_name(f"{path.name}.part"), path.with_name(f"{path.name}.etag")
    path.parent.mkdir(parents=True, exist_ok=True)
    part.touch()
    failures, furthest = 0, part.stat().st_size
    while True:
        try:
            _continue(url, part, version)
            break
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures += part.stat().st_size <= furthest
            furthest = max(furthest, part.stat().st_size)
            if failures >= _FRUITLESS_ATTEMPTS:
                raise MmsubError(
                    f"Cannot download {url}: {error}. Check the connection, any proxy "
                    "(HTTPS_PROXY) and the free space. Run the same command again to resume."
                ) from None
    part.replace(path)
    version.unlink(missing_ok=True)


def _continue(url: str, part: Path, version: Path) -> None:
    start = part.stat().st_size
    headers = {"User-Agent": f"mmsub/{__version__}"}
    if start:
        headers["Range"] = f"bytes={start}-"
        # If the file has changed since, the server sends all of the new one.
        if version.exists() and (seen := version.read_text()):
            headers["If-Range"] = seen
    try:
        request = urllib.request.Request(url, headers=headers)
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            part.write_bytes(b"")
        if error.code in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise MmsubError(
                f"{url} answers {error.code}. Check the study's ID on cBioPortal's Data Sets page. "
                "If its downloads have moved, give the new address as --url."
            ) from None
        raise
    with response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            start = 0
        elif not re.match(rf"bytes {start}-", response.headers.get("Content-Range", "")):
            part.write_bytes(b"")
            raise ConnectionError("the server sent another part than was asked for")
        size = None if response.length is None else start + response.length
        _check_size(size or 0, url)
        version.write_text(response.headers["ETag"] or response.headers["Last-Modified"] or "")
        megabytes = size and -(-size // _MEGABYTE)
        with part.open("r+b") as file, progress(f"Downloading {url}, MB", megabytes) as advance:
            file.truncate(file.seek(start))
            advance(start // _MEGABYTE)
            while chunk := response.read(_MEGABYTE):
                file.write(chunk)
                _check_size(file.tell(), url)
                advance()
            if size is not None and file.tell() < size:
                raise ConnectionError("the connection closed early")


def _check_size(size: int, url: str) -> None:
    if size > MAX_DOWNLOAD_BYTES:
        raise MmsubError(
            f"{url} is past the limit of {MAX_DOWNLOAD_BYTES >> 30} GB. "
            "Download it by other means, and run `mmsub init` on its tables."
        )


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


def fetch(
    name: str = PAM50_COHORT,
    *,
    out: Path | str | None = None,
    label: str = "SUBTYPE",
    url: str | None = None,
    sha256: Sequence[str] = (),
    overwrite: bool = False,
) -> tuple[Path, Path]:
    """Download a cBioPortal study into `out`. Return its study file and its data file.

    `url` is a mirror of the archives. If `sha256` is given, each archive must have one of those.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,99}", name, re.ASCII):
        raise MmsubError(f"{name!r} is not a study's ID. Use one such as brca_metabric.")
    out = Path(out or name)
    study_path, data_path = draft_paths(out, overwrite=overwrite)
    folders = [out / study for study in ((_ATLAS, _FIREHOSE) if name == PAM50_COHORT else (name,))]
    checksums = [sha256] if isinstance(sha256, str) else sha256
    sources = [_get(folder, url or DATAHUB, checksums, overwrite=overwrite) for folder in folders]

    tables = [path for path in (folders[0] / PATIENTS, folders[0] / SAMPLES) if path.exists()]
    sites = _write_sites(tables, folders[0] / _SITES)
    if name == PAM50_COHORT:
        study = load_study(PAM50_COHORT).model_dump(mode="json", exclude_unset=True)
        del study["modalities"]["image"]
        write_draft(study_path, study, ["The shipped tcga_brca study, without slides."])
        labelled = [f"{_ATLAS}/{PATIENTS}", f"{_ATLAS}/{_SITES}"]
        data = {
            "labels": {"path": labelled, "column": label, "site_column": _SITE_COLUMN},
            "modalities": {
                "cnv": {"path": f"{_ATLAS}/{CALLS}"},
                "clinical": {"path": f"{_FIREHOSE}/{PATIENTS}"},
            },
        }
    else:
        calls = folders[0] / CALLS
        draft = init(
            [*tables, *sites],
            label=label,
            out=out,
            cnv=calls if calls.exists() else None,
            site_column=_SITE_COLUMN if sites else None,
            overwrite=overwrite,
        )
        log.info("%s", draft)
        data = read_yaml(data_path)
    if (folders[0] / SAMPLES).exists():
        data["patient_ids"] = {"table": {"path": f"{folders[0].name}/{SAMPLES}"}}
    terms = "The data has its own terms: see LICENSE and meta_study.txt beside the tables."
    write_draft(data_path, data, [terms, *sources])
    return study_path, data_path


def _get(folder: Path, base_url: str, checksums: Sequence[str], *, overwrite: bool) -> str:
    """Download and unpack one archive, unless that was done before. Say where it came from."""
    archive = folder.with_name(f"{folder.name}.tar.gz")
    if not archive.exists():
        check_outputs([folder], overwrite=overwrite)
        download(f"{base_url.rstrip('/')}/{archive.name}", archive)
    with archive.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    if checksums and checksum not in [expected.lower() for expected in checksums]:
        raise MmsubError(
            f"{archive} has the SHA-256 {checksum}, which is not among those given. "
            "The study may have been updated. Delete the file to download it again."
        )
    if overwrite or not folder.exists():
        unpack(archive, folder)
    return f"cBioPortal's {archive.name}, SHA-256 {checksum}"


def _write_sites(tables: Sequence[Path], path: Path) -> list[Path]:
    """A TCGA barcode names the site that gave the tissue. Other studies get no such table."""
    patients = Records(RecordsSource(path=tuple(tables)), Reading("labels"), []).patients
    if not all(patient.startswith("TCGA-") for patient in patients):
        return []
    sites = [f"site {patient.split('-')[1]}" for patient in patients]
    write_csv(path, pd.DataFrame({"patient_id": patients, _SITE_COLUMN: sites}))
    return [path]
