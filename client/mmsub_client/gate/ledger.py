"""What a site has answered, and the privacy that it has spent."""

from collections import Counter

from pydantic import BaseModel, Field

from mmsub.federation.agreement import Agreement
from mmsub.federation.question import Noise

FORMAT_VERSION = 1


class Run(BaseModel):
    """One agreement, answered for one set of sites.

    Attributes:
        data: A digest of the site's data when the run began.
        rounds: Rounds with a lower number are answered, and can only be replayed.
        epsilon: Spent so far. None means that the answers had no differential privacy.
    """

    agreement: str
    study: str
    sites: list[str]
    data: str
    rounds: int = 0
    spending: list[tuple[Noise, int]] = Field(default_factory=list)
    epsilon: float | None = None
    delta: float | None = None

    def spending_with(self, releases: list[Noise]) -> Counter[Noise]:
        return Counter(dict(self.spending)) + Counter(releases)


class Ledger(BaseModel):
    """All of a site's runs.

    Attributes:
        sent: For each run that can resume, and each round, the digests of the reply's header and of
            the whole reply.
        saves: How often it was written, which tells the newer of two ledgers.
        audit_lines: With `audit_hash`, it pins the end of the audit log, so that a cut shows.
    """

    runs: list[Run] = Field(default_factory=list)
    sent: dict[str, dict[int, tuple[str, str]]] = Field(default_factory=dict)
    saves: int = 0
    audit_lines: int = 0
    audit_hash: str = ""

    @property
    def epsilon(self) -> float:
        """Runs add up plainly, which holds however one run's questions depend on another's."""
        return sum(run.epsilon or 0 for run in self.runs)

    @property
    def delta(self) -> float:
        return sum(run.delta or 0 for run in self.runs)

    def latest(self, agreement: str) -> Run | None:
        return next((run for run in reversed(self.runs) if run.agreement == agreement), None)

    def charge_in_full(self, agreement: Agreement, sites: list[str], data: str) -> None:
        """Count all that the agreement allows, because the record of what left has a gap."""
        run, study = self.latest(agreement.fingerprint), agreement.study
        if run is None or run.sites != sites:
            run = Run(agreement=agreement.fingerprint, study=study.name, sites=sites, data=data)
            self.runs.append(run)
        if study.privacy.epsilon is not None:
            run.epsilon, run.delta = study.privacy.epsilon, study.privacy.delta

    def raise_to(self, epsilon: float) -> None:
        """Count what a security officer knows to be spent, beyond the runs here."""
        if epsilon > self.epsilon:
            gap = epsilon - self.epsilon
            self.runs.append(Run(agreement="", study="recovered", sites=[], data="", epsilon=gap))
