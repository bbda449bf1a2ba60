"""What a site has answered, and the privacy that it has spent."""

from collections import Counter

from pydantic import BaseModel, Field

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
    """`audit_lines` and `audit_hash` pin the end of the audit log, so that a cut shows."""

    format_version: int = FORMAT_VERSION
    runs: list[Run] = Field(default_factory=list)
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
