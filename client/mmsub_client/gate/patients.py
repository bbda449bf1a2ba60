"""Which patients each run covered, as keyed hashes of their IDs."""

import hmac
import secrets
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from mmsub._util.files import write_durably
from mmsub._util.progress import log

_HASH_BYTES = 16

type Hashes = frozenset[bytes]


class PatientLists:
    """Lists of patients, each named by its keyed digest. Without a `folder` they are not kept.

    The key lies outside the folder, so the folder alone cannot be searched for an ID.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._lists: dict[str, Hashes | None] = {}

    @cached_property
    def _key(self) -> bytes:
        if self._folder is None:
            return secrets.token_bytes(32)
        path = self._folder.with_name(f"{self._folder.name}-patients.key")
        if not path.exists():
            write_durably(path, secrets.token_bytes(32))
        return path.read_bytes()

    def hashes(self, patients: Iterable[str]) -> list[bytes]:
        return [self._digest(f"patient {patient.casefold()}".encode()) for patient in patients]

    def add(self, hashes: Iterable[bytes]) -> str:
        members = frozenset(hashes)
        content = b"".join(sorted(members))
        name = self._digest(b"list " + content).hex()
        if self._folder:
            write_durably(self._folder / "patients" / name, content)
        self._lists[name] = members
        return name

    def get(self, name: str) -> Hashes | None:
        """None if the list or the key is lost or damaged. It then stands for every patient."""
        if name not in self._lists:
            self._lists[name] = self._read(name)
        return self._lists[name]

    def naming(self, patient: bytes, names: Iterable[str]) -> frozenset[str]:
        """Those of the lists that may hold the patient."""
        return frozenset(n for n in names if (held := self.get(n)) is None or patient in held)

    def _read(self, name: str) -> Hashes | None:
        if self._folder is None:
            return None
        path = self._folder / "patients" / name
        content = path.read_bytes() if path.is_file() else b""
        if self._digest(b"list " + content).hex() != name:
            log.warning(
                "%s or its key is lost or damaged, so its runs count against every patient, new "
                "ones too. Restore both from a backup.",
                path,
            )
            return None
        return frozenset(
            content[at : at + _HASH_BYTES] for at in range(0, len(content), _HASH_BYTES)
        )

    def _digest(self, content: bytes) -> bytes:
        return hmac.digest(self._key, content, "sha256")[:_HASH_BYTES]
