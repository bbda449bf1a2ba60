"""The audit log: one JSON line for each thing that left the site, chained by hashes."""

import hashlib
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub._util.files import check_format_version
from mmsub_client.gate.ledger import Ledger

FORMAT_VERSION = 1
REMEDY = "Tell your security officer, who can run `mmsub client recover`."


def append(path: Path, event: dict[str, Any], ledger: Ledger) -> None:
    """Write a line durably, and make it the end that `ledger` pins."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    entry = {"format_version": FORMAT_VERSION, "time": time, **event, "previous": ledger.audit_hash}
    line = json.dumps(entry).encode() + b"\n"
    path.touch(0o600)
    with path.open("ab") as file:
        file.write(line)
        file.flush()
        os.fsync(file.fileno())
    ledger.audit_lines += 1
    ledger.audit_hash = hashlib.sha256(line).hexdigest()


def whole_lines(path: Path) -> list[bytes]:
    """A line without its end was cut by a crash, before its answer could leave."""
    content = path.read_bytes() if path.exists() else b""
    return [line + b"\n" for line in content.split(b"\n")[:-1]]


def verified_lines(path: Path, ledger: Ledger) -> list[bytes]:
    """The log's whole lines, once the chain and its end agree with the ledger."""
    lines = whole_lines(path)
    hashes = ["", *(hashlib.sha256(line).hexdigest() for line in lines)]
    for number, entry in enumerate(entries(lines, path)):
        if entry.get("previous") != hashes[number]:
            raise _tampered(path, f"line {number + 1} does not follow from the line before it")
    if len(lines) < ledger.audit_lines:
        raise _tampered(path, f"it has {len(lines)} lines, and the ledger {ledger.audit_lines}")
    if hashes[ledger.audit_lines] != ledger.audit_hash:
        raise _tampered(path, f"line {ledger.audit_lines} is not the one that the ledger recorded")
    # One line more is a crash between the two writes.
    if len(lines) > ledger.audit_lines + 1:
        raise _tampered(path, "it goes on past the ledger, so the ledger is old or was removed")
    return lines


def entries(lines: list[bytes], path: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, start=1):
        try:
            entry = json.loads(line)
            version = entry["format_version"]
        except ValueError, KeyError, TypeError:
            raise _tampered(path, f"line {number} is not an entry") from None
        check_format_version(version, FORMAT_VERSION, origin=f"{path}, line {number},")
        yield entry


def _tampered(path: Path, evidence: str) -> MmsubError:
    return MmsubError(f"The audit log {path} was changed: {evidence}. {REMEDY}")
