"""Downloading one large file, and going on where an interrupted download stopped."""

import ssl
from pathlib import Path

import httpx

from mmsub._util.errors import MmsubError
from mmsub._util.progress import progress
from mmsub._version import __version__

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
        except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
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
    headers = {"User-Agent": f"mmsub/{__version__}", "Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
        # If the file has changed since, the server sends all of the new one.
        if version.exists() and (seen := version.read_text()):
            headers["If-Range"] = seen
    # The system's certificates include those of a hospital's own proxy.
    trusted = ssl.create_default_context()
    with httpx.stream(
        "GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True, verify=trusted
    ) as response:
        if response.status_code in (httpx.codes.FORBIDDEN, httpx.codes.NOT_FOUND):
            raise MmsubError(
                f"{url} answers {response.status_code}. Check the study's ID on cBioPortal's Data "
                "Sets page. If its downloads have moved, give the new address as --url."
            )
        if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            part.write_bytes(b"")
        if not response.is_success:
            raise ConnectionError(f"the server answers {response.status_code}")
        if response.status_code != httpx.codes.PARTIAL_CONTENT:
            start = 0
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            part.write_bytes(b"")
            raise ConnectionError("the server sent another part than was asked for")
        length = int(response.headers.get("Content-Length", 0))
        _check_size(start + length, url)
        version.write_text(response.headers.get("ETag", response.headers.get("Last-Modified", "")))
        megabytes = (start + length) // _MEGABYTE if length else None
        with part.open("r+b") as file, progress(f"Downloading {url}, MB", megabytes) as advance:
            file.truncate(file.seek(start))
            shown = 0
            for chunk in response.iter_raw():
                file.write(chunk)
                _check_size(file.tell(), url)
                advance(file.tell() // _MEGABYTE - shown)
                shown = file.tell() // _MEGABYTE


def _check_size(size: int, url: str) -> None:
    if size > MAX_DOWNLOAD_BYTES:
        raise MmsubError(
            f"{url} is past the limit of {MAX_DOWNLOAD_BYTES >> 30} GB. "
            "Download it by other means, and run `mmsub init` on its tables."
        )
