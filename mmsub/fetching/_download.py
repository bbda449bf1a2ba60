"""One download that can be resumed."""

import http.client
import re
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path

from mmsub._version import __version__
from mmsub.errors import MmsubError
from mmsub.progress import progress

MAX_DOWNLOAD_BYTES = 8 << 30
_TIMEOUT_SECONDS = 60
_FRUITLESS_ATTEMPTS = 3
_MEGABYTE = 1 << 20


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
