"""Where the gate writes down each answer, before the answer leaves."""

import fcntl
import hashlib
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mmsub._util.errors import MmsubError
from mmsub._util.files import read_stored_json, write_durably
from mmsub.federation.wire import Frames
from mmsub.settings import parse_settings
from mmsub_client.gate import audit
from mmsub_client.gate.ledger import FORMAT_VERSION, Ledger, Run

type Describe = Callable[[], dict[str, Any]]

LEDGER_FILE = "ledger.json"
AUDIT_FILE = "audit.jsonl"


class SiteStore:
    """A throwaway ledger for a simulated site. It keeps no answers, so it replays none."""

    def __init__(self) -> None:
        self.ledger = Ledger()

    def stored(self, run: Run, number: int) -> Frames | None:
        return None

    def store(self, run: Run, number: int, reply: Frames) -> None:
        pass

    def record(self, describe: Describe) -> None:
        """Log what is about to leave, and save the ledger as it now stands."""


class DiskStore(SiteStore):
    """A deployed site's answers, ledger and audit log. One process at a time can open it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._lock = (folder / "ledger.lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise MmsubError(f"Another mmsub process is using {folder}. Stop it first.") from None
        self.ledger = read_ledger(folder)
        lines = audit.verified_lines(folder / AUDIT_FILE, self.ledger)
        if (folder / AUDIT_FILE).exists():
            os.truncate(folder / AUDIT_FILE, sum(map(len, lines)))
        if len(lines) > self.ledger.audit_lines:
            self._save_ledger(hashlib.sha256(lines[-1]).hexdigest())

    def close(self) -> None:
        self._lock.close()

    def stored(self, run: Run, number: int) -> Frames | None:
        path = self._answer_path(run, number)
        if not path.exists():
            return None
        with path.open("rb") as file:
            return [file.read(size) for size in np.load(file)]

    def store(self, run: Run, number: int, reply: Frames) -> None:
        sizes = io.BytesIO()
        np.save(sizes, [len(frame) for frame in reply])
        write_durably(self._answer_path(run, number), b"".join([sizes.getvalue(), *reply]))

    def record(self, describe: Describe) -> None:
        path = self._folder / AUDIT_FILE
        self._save_ledger(audit.append(path, describe(), previous=self.ledger.audit_hash))

    def _save_ledger(self, audit_hash: str) -> None:
        self.ledger.audit_lines += 1
        self.ledger.audit_hash = audit_hash
        write_durably(self._folder / LEDGER_FILE, self.ledger.model_dump_json(indent=1).encode())

    def _answer_path(self, run: Run, number: int) -> Path:
        sites = hashlib.sha256(repr(run.sites).encode()).hexdigest()
        name = f"{run.agreement[:32]}-{sites[:32]}"
        return self._folder / "answers" / name / f"{number}.v{FORMAT_VERSION}"


def forget_answers(folder: Path, agreement: str) -> None:
    """The ledger still counts those rounds, so they are refused and never answered anew."""
    for answers in (folder / "answers").glob(f"{agreement[:32]}-*"):
        shutil.rmtree(answers)


def read_ledger(folder: Path) -> Ledger:
    path = folder / LEDGER_FILE
    if not path.exists():
        return Ledger()
    return parse_settings(
        Ledger, read_stored_json(path, FORMAT_VERSION, what="a site's folder"), origin=path
    )
