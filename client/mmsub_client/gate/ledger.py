"""What a site has answered, and the privacy that it has spent."""

from collections import Counter
from collections.abc import Collection

from pydantic import BaseModel, Field

from mmsub.federation.agreement import Agreement
from mmsub.federation.question import Noise
from mmsub.jobs.base import Plan
from mmsub.privacy.budget import Charge, Spent, add_up

FORMAT_VERSION = 1
_RECOVERED = "recovered"


class Run(BaseModel):
    """One agreement, answered for one set of sites.

    Attributes:
        data: A digest of the site's data when the run began.
        rounds: Rounds with a lower number are answered, and can only be replayed.
        epsilon: Spent so far. None means that the answers had no differential privacy.
        approved: The epsilon of the whole run.
        mu: Spent so far. None where runs add plainly: with sampling, or from version 0.1.0.
        patients: The name of its list of patients. Until it has one, it counts against everyone.
    """

    agreement: str
    study: str
    sites: list[str]
    data: str
    rounds: int = 0
    spending: list[tuple[Noise, int]] = Field(default_factory=list)
    epsilon: float | None = None
    delta: float | None = None
    approved: float | None = None
    mu: float | None = None
    patients: str | None = Field(default=None, pattern=r"^[0-9a-f]{32}$")

    @property
    def charge(self) -> Charge:
        epsilon = self.epsilon if self.mu is None else self.approved
        is_total = not self.agreement and self.study == _RECOVERED
        return Charge(epsilon or 0, self.delta or 0, self.mu, is_total)

    def spending_with(self, releases: list[Noise]) -> Counter[Noise]:
        return Counter(dict(self.spending)) + Counter(releases)


class Ledger(BaseModel):
    """All of a site's runs.

    Attributes:
        sent: For each run that can resume, and each round, the digests of the reply's header and of
            the whole reply.
        groups: Each combination of the runs' lists that some patient is on.
        saves: How often it was written, which tells the newer of two ledgers.
        audit_lines: With `audit_hash`, it pins the end of the audit log, so that a cut shows.
    """

    runs: list[Run] = Field(default_factory=list)
    sent: dict[str, dict[int, tuple[str, str]]] = Field(default_factory=dict)
    groups: list[tuple[str, ...]] = Field(default_factory=list)
    saves: int = 0
    audit_lines: int = 0
    audit_hash: str = ""

    @property
    def lists(self) -> set[str]:
        return {run.patients for run in self.runs if run.patients}

    @property
    def unlisted(self) -> list[Run]:
        """Private runs whose patients are not known: of version 0.1.0, or after a recovery."""
        return [run for run in self.runs if run.epsilon is not None and not run.patients]

    def spent(self, lists: Collection[str], *, without: Run | None = None) -> Spent:
        """By a patient who is on these lists."""
        return add_up(
            run.charge
            for run in self.runs
            if run.epsilon is not None and run is not without
            if not run.patients or run.patients in lists
        )

    @property
    def epsilon(self) -> float:
        """The most that any one patient has spent."""
        return max(self.spent(group).epsilon for group in [(), *self.groups])

    def latest(self, agreement: str) -> Run | None:
        return next((run for run in reversed(self.runs) if run.agreement == agreement), None)

    def charge_in_full(self, agreement: Agreement, sites: list[str], data: str) -> None:
        """Count all that the agreement allows, because the record of what left has a gap."""
        run, study = self.latest(agreement.fingerprint), agreement.study
        if run is None or run.sites != sites:
            run = Run(agreement=agreement.fingerprint, study=study.name, sites=sites, data=data)
            self.runs.append(run)
        if charge := Plan(agreement).charge:
            run.epsilon = run.approved = charge.epsilon
            run.delta, run.mu = charge.delta, charge.mu

    def raise_to(self, epsilon: float) -> None:
        """Count what a security officer knows to be spent, for every patient."""
        if epsilon:
            self.runs.append(
                Run(agreement="", study=_RECOVERED, sites=[], data="", epsilon=epsilon)
            )
