"""JSON with a format version, and the digests that show damage to what was stored.

The digests are no signatures: whoever can write a file can write its digest. Files of release 0.1.0
have none, and are read as they are.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub._util.files import check_format_version, read_limited

MAX_JSON_BYTES = 256 << 20
_DIGEST_KEY = "sha256"


def stored_json(values: Mapping[str, Any], format_version: int, *, digest: bool = True) -> bytes:
    # The digest is of the values as they will be read, with every key a string.
    content = json.loads(json.dumps({"format_version": format_version, **values}, allow_nan=False))
    if digest:
        content[_DIGEST_KEY] = _digest_of(content)
    return json.dumps(content, indent=1).encode() + b"\n"


def read_stored_json(
    path: Path,
    format_version: int,
    *,
    what: str,
    remedy: str = "Get it again.",
    max_bytes: int = MAX_JSON_BYTES,
) -> dict[str, Any]:
    """The values, without the version and the digest. `remedy` is for a damaged file."""
    text = read_limited(path, max_bytes, what=what)
    try:
        values = {**json.loads(text)}
        found = values["format_version"]
    except ValueError, KeyError, TypeError, RecursionError:
        raise MmsubError(f"{path} is damaged, or is not {what}. {remedy}") from None
    digest = values.pop(_DIGEST_KEY, None)
    if digest is not None and digest != _digest_of(values):
        newer = "" if found == format_version else " Upgrade mmsub if a later release wrote it."
        raise MmsubError(f"{path} is damaged: it does not match its digest. {remedy}{newer}")
    check_format_version(found, format_version, origin=path)
    del values["format_version"]
    return values


def array_digests(folder: Path) -> dict[str, str]:
    """The SHA-256 of each safetensors file, by its path within `folder`."""
    digests = {}
    for path in sorted(folder.rglob("*.safetensors")):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digests[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return digests


def check_array_digests(folder: Path, digests: Mapping[str, str], *, remedy: str) -> None:
    found = array_digests(folder)
    for name, digest in dict(digests).items():
        if found.get(name) != digest:
            fault = "damaged: it does not match its digest" if name in found else "missing"
            raise MmsubError(f"{folder / name} is {fault}. {remedy}")


def _digest_of(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
