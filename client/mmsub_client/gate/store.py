"""Where the gate writes down each answer, before the answer leaves.

The ledger has a copy outside its folder, so that deleting the folder, or restoring it alone, shows.
"""

import hashlib
import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from mmsub._util.errors import MmsubError
from mmsub._util.files import sync, write_durably
from mmsub._util.memory import evict
from mmsub._util.progress import log
from mmsub._util.stored import read_stored_json, stored_json
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import Frame, Frames
from mmsub.settings import parse_settings
from mmsub_client.gate import audit
from mmsub_client.gate.ledger import FORMAT_VERSION, Ledger, Run
from mmsub_client.gate.patients import PatientLists

type Describe = Callable[[], dict[str, Any]]

LEDGER_FILE = "ledger.json"
AUDIT_FILE = "audit.jsonl"


class StoreError(MmsubError):
    """The disk failed. Nothing more may leave until the store is opened again."""


class Reply:
    """The frames that leave, hashed once for both the ledger and the audit log."""

    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.sizes = [len(frame) for frame in frames]

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for frame in self.frames:
            digest.update(frame)
        return digest.hexdigest()

    @property
    def digests(self) -> tuple[str, str]:
        """Of its header, and of all that is stored."""
        return _digest(self.frames[0]), _digest(f"{self.sizes} {self.sha256}".encode())


class SiteStore:
    """A throwaway ledger for a simulated site. It keeps no answers, so it replays none."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.lists = PatientLists()

    def was_asked(self, run: Run, number: int, envelope: bytes) -> bool:
        """Whether this round was answered with this header, and so was the same question."""
        return False

    def stored(self, run: Run, number: int) -> Reply | None:
        """The reply that was sent, unless it is lost or damaged."""
        return None

    def store(self, run: Run, number: int, reply: Reply) -> None:
        """Refuses a reply that differs from one that was sent, since both have the same mask."""

    def record(self, describe: Describe) -> None:
        """Log what is about to leave, and save the ledger as it now stands."""


class DiskStore(SiteStore):
    """A deployed site's answers, ledger and audit log. One process at a time can open it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.lists = PatientLists(folder)
        self._failure: StoreError | None = None
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        sync(folder.parent)
        self._lock = FileLock(folder / "ledger.lock", blocking=False, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise MmsubError(f"Another mmsub process is using {folder}. Stop it first.") from None
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        self.ledger, path = read_ledger(self._folder), self._folder / AUDIT_FILE
        lines = audit.verified_lines(path, self.ledger)
        if path.exists():
            os.truncate(path, sum(map(len, lines)))
        if len(lines) > self.ledger.audit_lines:
            self.ledger.audit_lines += 1
            self.ledger.audit_hash = hashlib.sha256(lines[-1]).hexdigest()
        if lines:
            # The copy may be missing, or a line behind.
            save_ledger(self._folder, self.ledger)

    def close(self) -> None:
        self._lock.release()

    def was_asked(self, run: Run, number: int, envelope: bytes) -> bool:
        sent = self._sent(run, number)
        return sent is not None and sent[0] == _digest(envelope)

    def stored(self, run: Run, number: int) -> Reply | None:
        if not (sent := self._sent(run, number)):
            return None
        path = self._answer_path(run, number)
        # NumPy's reader raises errors of many kinds on a damaged header.
        with suppress(Exception), path.open("rb") as file:
            reply = Reply([file.read(size) for size in np.load(file)])
            if reply.digests == sent:
                return reply
        log.warning("The stored answer %s is lost or damaged, so it is computed again.", path)
        return None

    def store(self, run: Run, number: int, reply: Reply) -> None:
        sizes, path = io.BytesIO(), self._answer_path(run, number)
        np.save(sizes, reply.sizes)
        if (sent := self._sent(run, number)) and sent != reply.digests:
            raise Refusal(
                Code.ALREADY_ANSWERED,
                f"The stored answer {path} is lost or damaged, and does not come out the same "
                "again. Restore it from a backup, or ask for a new agreement.",
            )
        with self._writing(), ThreadPoolExecutor(1) as meanwhile:
            digests = meanwhile.submit(lambda: reply.digests)
            if _name_of(run) not in self.ledger.sent:
                # Going on without a site ends the run that had it.
                self.forget(run.agreement)
            write_durably(path, sizes.getvalue(), *reply.frames)
            evict(path)
        self.ledger.sent.setdefault(_name_of(run), {})[number] = digests.result()

    def forget(self, agreement: str) -> None:
        """The ledger still counts those rounds, so they are refused and never answered anew."""
        prefix = agreement[:32]
        self.ledger.sent = {k: v for k, v in self.ledger.sent.items() if not k.startswith(prefix)}
        for answers in self._folder.glob(f"answers/{prefix}-*"):
            shutil.rmtree(answers)

    def record(self, describe: Describe) -> None:
        with self._writing():
            audit.append(self._folder / AUDIT_FILE, describe(), self.ledger)
            save_ledger(self._folder, self.ledger)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After a failed write, the files may not be what this process believes."""
        if not self._failure:
            try:
                yield
                return
            except OSError as error:
                self._failure = StoreError(
                    f"Cannot write in {self._folder}: {error.strerror}. The answer was not sent. "
                    "Free some space or fix the disk, and start the node again."
                )
        raise self._failure

    def _sent(self, run: Run, number: int) -> tuple[str, str] | None:
        return self.ledger.sent.get(_name_of(run), {}).get(number)

    def _answer_path(self, run: Run, number: int) -> Path:
        return self._folder / "answers" / _name_of(run) / f"{number}.v{FORMAT_VERSION}"


def drop_other_answers(folder: Path, agreements: Iterable[str]) -> None:
    """Only approved agreements can resume. Approved again, another's are computed again."""
    kept = tuple(agreement[:32] for agreement in agreements)
    for answers in folder.glob("answers/*"):
        if not answers.name.startswith(kept):
            shutil.rmtree(answers, ignore_errors=True)


def ledger_files(folder: Path) -> tuple[Path, Path]:
    """The ledger and its copy, in the order in which they are written."""
    return folder / LEDGER_FILE, folder.with_name(f"copy-of-{folder.name}-{LEDGER_FILE}")


def save_ledger(folder: Path, ledger: Ledger) -> None:
    ledger.saves += 1
    content = stored_json(ledger.model_dump(mode="json"), FORMAT_VERSION)
    for path in ledger_files(folder):
        write_durably(path, content)


def load_ledger_file(path: Path) -> Ledger:
    values = read_stored_json(path, FORMAT_VERSION, what="a ledger", remedy=audit.REMEDY)
    return parse_settings(Ledger, values, origin=path)


def read_ledger(folder: Path) -> Ledger:
    """Raises if the ledger is damaged, or if anything at the site shows that it is lost or old."""
    path, copy = ledger_files(folder)
    # The copy first, so that a running node's next answer cannot make the ledger look old.
    saves = load_ledger_file(copy).saves if copy.exists() else 0
    # Release 0.1.0 kept no copy, so its finished runs are the evidence.
    if not path.exists() and not saves and not any(folder.parent.glob("finished/*")):
        return Ledger()
    if not path.exists() or (ledger := load_ledger_file(path)).saves < saves:
        raise MmsubError(
            f"This site has answered more than {path} shows: the ledger is old or was removed. "
            f"{audit.REMEDY}"
        )
    return ledger


def _name_of(run: Run) -> str:
    return f"{run.agreement[:32]}-{_digest(repr(run.sites).encode())}"


def _digest(content: Frame) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
