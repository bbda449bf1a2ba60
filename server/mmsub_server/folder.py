"""A coordinator's folder: its register of hospitals, its invitation, and the jobs on offer."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from pydantic import ConfigDict, Field, PrivateAttr

from mmsub._util.errors import MmsubError
from mmsub.deployment.check_in import Decision
from mmsub.deployment.documents import Document, Invitation, Proposal
from mmsub.federation.agreement import Agreement, SiteCard
from mmsub.settings import unknown_name
from mmsub_server.departures import Departure


class Register(Document):
    """`revoked` holds the node keys that can never be enrolled again."""

    what = "a coordinator's file: check --folder, or run `mmsub server init`"
    if_damaged = "Restore it from a backup."

    certificate: Path
    key: Path
    sites: dict[str, SiteCard] = Field(default_factory=dict)
    revoked: tuple[str, ...] = ()


class Entry(Document):
    """A job, and what the coordinator has asked of it. Only commands write it.

    Attributes:
        start_from: The earlier run whose models it reuses.
        without: Sites to go on without.
        resumed: When it was last told to try again.
    """

    what = "a job from `mmsub server propose`"
    if_damaged = "Restore it from a backup, or delete it and propose again."

    agreement: Agreement
    proposed: str = ""
    start_from: Path | None = None
    without: tuple[str, ...] = ()
    resumed: float = 0
    withdrawn: bool = False


class Milestones(Document):
    """How far one job has come. Only the process that runs it writes this.

    Attributes:
        sites: Those that answered the roll call, and so may have contributed.
        out: Set before the results are written, so that a restart may replace half-written ones.
        rounds: How many the finished job asked.
        released: The sites that have confirmed its end, with any model on their disk.
        note: The result in a sentence, or why the job stopped.
    """

    model_config = ConfigDict(frozen=False)
    what = "the record of a run"
    if_damaged = "If the training is not over, delete it and run again: the sites keep their own."

    agreement: str
    decisions: dict[str, Decision] = Field(default_factory=dict)
    sites: tuple[str, ...] = ()
    departures: tuple[Departure, ...] = ()
    out: Path | None = None
    written: bool = False
    finished: str = ""
    rounds: int = 0
    released: tuple[str, ...] = ()
    note: str = ""
    _path: Path = PrivateAttr()

    @classmethod
    def of(cls, path: Path) -> Self:
        self = cls.load(path) if path.exists() else cls(agreement=path.stem)
        self._path = path
        return self

    def record(self, **changes: Any) -> None:
        if any(getattr(self, name) != value for name, value in changes.items()):
            for name, value in changes.items():
                setattr(self, name, value)
            self.save(self._path)

    @property
    def departed(self) -> set[str]:
        return {name for departure in self.departures for name in departure.sites}

    def taking_part(self, agreement: Agreement, without: Collection[str]) -> list[str]:
        """No site can join once the roll has been called."""
        return sorted(set(self.sites or agreement.sites) - self.departed - set(without))


class CoordinatorFolder:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.register_file = self.folder / "coordinator.json"
        self.invitation_file = self.folder / "invitation.json"
        self.agreement_file = self.folder / "agreement.json"
        self.jobs_folder = self.folder / "jobs"

    def prior_folder(self, digest: str) -> Path:
        return self.folder / "priors" / digest[:24]

    def validated_folder(self, digest: str) -> Path:
        """A copy of the model that a job validates."""
        return self.folder / "validated" / digest[:24]

    def entry_file(self, fingerprint: str) -> Path:
        return self.jobs_folder / f"{fingerprint}.json"

    def milestones_file(self, fingerprint: str) -> Path:
        return self.folder / "runs" / f"{fingerprint}.json"

    @property
    def register(self) -> Register:
        return Register.load(self.register_file)

    @contextmanager
    def editing_register(self) -> Iterator[Register]:
        """A command and the service may both change it."""
        self.register  # noqa: B018  (before a lock file is made in a mistyped folder)
        with FileLock(self.folder / "coordinator.lock"):
            yield self.register

    @property
    def invitation(self) -> Invitation:
        return Invitation.load(self.invitation_file)

    @property
    def agreement(self) -> Agreement:
        """The one that was proposed last."""
        if not self.agreement_file.exists():
            step = "add" if not self.register.sites else "propose"
            raise MmsubError(f"{self.folder} has no agreement yet. Run `mmsub server {step}`.")
        return Proposal.load(self.agreement_file).agreement

    def milestones(self, fingerprint: str) -> Milestones:
        return Milestones.of(self.milestones_file(fingerprint))

    def entry(self, agreement: Agreement) -> Entry:
        """Release 0.1.0 kept only its last agreement, with no entry."""
        path = self.entry_file(agreement.fingerprint)
        return Entry.load(path) if path.exists() else Entry(agreement=agreement)

    def entries(self, *, skipping: Collection[str] = ()) -> dict[str, Entry]:
        """By fingerprint, oldest first."""
        found = []
        for path in self.jobs_folder.glob("[!.]*.json"):
            if path.stem not in skipping:
                try:
                    found.append(Entry.load(path))
                except MmsubError:
                    # `propose` may have just replaced it.
                    if path.exists():
                        raise
        with suppress(MmsubError):
            last = self.agreement
            if last.fingerprint not in skipping and not self.entry_file(last.fingerprint).exists():
                found.append(Entry(agreement=last))
        return {e.agreement.fingerprint: e for e in sorted(found, key=lambda e: e.proposed)}


def check_names(option: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise MmsubError(f"{option}: {unknown_name('site', name, list(known))}")
