"""The little that a coordinator must remember of a run, across its own restarts."""

from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, PrivateAttr

from mmsub.deployment.papers import Stored
from mmsub.federation.agreement import Agreement


class Milestones(Stored):
    """How far the training of one agreement has come.

    Attributes:
        sites: Those that answered the roll call, and so may have contributed.
        out: Set before the results are written, so that a restart may replace half-written ones.
        released: The sites that have heard that the run is over.
    """

    model_config = ConfigDict(frozen=False)
    what = "the record of a run"

    agreement: str
    sites: tuple[str, ...] = ()
    out: Path | None = None
    written: bool = False
    released: tuple[str, ...] = ()
    _path: Path = PrivateAttr()

    @classmethod
    def of(cls, folder: Path, agreement: Agreement) -> Self:
        path = folder / "runs" / f"{agreement.fingerprint}.json"
        self = cls.load(path) if path.exists() else cls(agreement=agreement.fingerprint)
        self._path = path
        return self

    def note(self, **changes: Any) -> None:
        for name, value in changes.items():
            setattr(self, name, value)
        self.save(self._path)
