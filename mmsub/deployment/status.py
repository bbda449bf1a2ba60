"""What a running coordinator or node is doing, for `status` in another process to read."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_json
from mmsub._util.stored import read_stored_json
from mmsub.settings import Settings

FORMAT_VERSION = 1
CONNECTED, AWAY = "connected", "away"

_STATUS_FILE = "status.json"
_LOCK_FILE = "run.lock"


class Status(Settings):
    """`awaited` and `links` name sites at a coordinator, and the coordinator at a site.

    A site's `note` may name patients, so no page shows it.
    """

    agreement: str = ""
    running: bool = False
    stage: str = "not started"
    round: int | None = None
    awaited: tuple[str, ...] = ()
    links: dict[str, str] = Field(default_factory=dict)
    note: str = ""
    since: str = ""

    def __str__(self) -> str:
        links = ", ".join(f"{party} ({state})" for party, state in self.links.items())
        lines = {
            "Agreement": self.agreement,
            "Process": "running" if self.running else "not running",
            "Stage": self.stage,
            "Round": self.round,
            "Waiting for": ", ".join(self.awaited) if self.running else "",
            "Links": links if self.running else "",
            "Since": self.since,
            "Note": self.note,
        }
        return "\n".join(f"{key}: {text}" for key, text in lines.items() if text not in ("", None))


def now() -> str:
    return datetime.now().astimezone().isoformat(" ", "seconds")


class StatusWriter:
    """Where the one running process of a folder posts its status."""

    def __init__(self, folder: Path, agreement: str) -> None:
        self._path = folder / _STATUS_FILE
        self._posted: dict[str, Any] = {"agreement": agreement}

    def post(self, **changes: Any) -> None:
        if (status := self._posted | changes) != self._posted:
            self._posted = status
            # A full disk is reported by the first write that matters.
            with suppress(OSError):
                write_json(self._path, {"format_version": FORMAT_VERSION, **status, "since": now()})


@contextmanager
def running(folder: Path, agreement: str = "") -> Iterator[StatusWriter]:
    """Hold the folder until the block ends or the process dies."""
    try:
        # A `status` command holds it for an instant.
        lock = FileLock(folder / _LOCK_FILE).acquire(timeout=0.2)
    except Timeout:
        raise MmsubError(f"mmsub is already running in {folder}. Stop it first.") from None
    with lock:
        board = StatusWriter(folder, agreement)
        board.post(stage="starting")
        try:
            yield board
        except MmsubError as error:
            board.post(note=f"Stopped: {error}")
            raise


def is_running(folder: Path) -> bool:
    if not (folder / _LOCK_FILE).exists():
        return False
    try:
        with FileLock(folder / _LOCK_FILE, timeout=0.02, poll_interval=0.005):
            return False
    except Timeout:
        return True


def read_status(folder: Path, agreement: str) -> Status:
    """The status of `agreement`, or of whichever one a process is running."""
    path, alive = folder / _STATUS_FILE, is_running(folder)
    if path.exists():
        values = read_stored_json(path, FORMAT_VERSION, what="a status", remedy="Delete it.")
        if alive or values["agreement"] == agreement:
            return Status(**values, running=alive)
    return Status(agreement=agreement, running=alive)
