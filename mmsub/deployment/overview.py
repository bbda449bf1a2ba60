"""All that a party knows of its consortium: for `status`, the page and the metrics."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import Field

from mmsub._util.errors import MmsubError
from mmsub.deployment.description import printable
from mmsub.deployment.documents import ID_LENGTH
from mmsub.deployment.status import Status
from mmsub.federation.agreement import Agreement
from mmsub.settings import Settings

FINISHED, WITHDRAWN = "finished", "withdrawn"
_SHORTEST_ID = 4


class JobSummary(Settings):
    """No text here names a patient.

    Attributes:
        date: When it finished, or else when it was proposed or approved.
        decisions: At a coordinator, what each site has said.
        answers, bytes_sent, epsilon_spent: At a site, what its audit log says has left.
        model: The model's folder, if the job gave one.
    """

    fingerprint: str
    job: str
    study: str
    sites: tuple[str, ...]
    epsilon: float | None
    state: str
    date: str = ""
    note: str = ""
    decisions: dict[str, str] = Field(default_factory=dict)
    answers: int = 0
    bytes_sent: int = 0
    epsilon_spent: float | None = None
    results: str = ""
    model: str = ""

    @classmethod
    def of(cls, agreement: Agreement, **values: Any) -> Self:
        terms = {
            "fingerprint": agreement.fingerprint,
            "job": agreement.job,
            "study": agreement.study.name,
            "sites": tuple(agreement.sites),
            "epsilon": agreement.study.privacy.epsilon,
        }
        return cls(**terms | values)

    @property
    def id(self) -> str:
        return self.fingerprint[:ID_LENGTH]

    @property
    def is_open(self) -> bool:
        return self.state not in (FINISHED, WITHDRAWN)

    @property
    def privacy(self) -> str:
        return "no differential privacy" if self.epsilon is None else f"epsilon {self.epsilon:g}"

    @property
    def by_decision(self) -> list[str]:
        sites: dict[str, list[str]] = {}
        for site, decision in self.decisions.items():
            sites.setdefault(decision, []).append(site)
        return [f"{', '.join(names)}: {decision}" for decision, names in sites.items()]

    def __str__(self) -> str:
        head = f"{self.id}  {self.date[:10]}  {self.job} {self.study}, {self.privacy}: {self.state}"
        details = [
            *(self.by_decision if self.is_open and self.decisions else [", ".join(self.sites)]),
            *self.note.splitlines(),
            self.model or self.results,
        ]
        lines = (textwrap.indent(printable(line), "    ") for line in details if line)
        return "\n".join([printable(head), *lines])


class Budget(Settings):
    """In epsilon, for the patient who has spent most. `left` is the largest study that fits."""

    limit: float
    spent: float
    left: float


class Overview(Status):
    """`jobs` are oldest first. Only a hospital has a `budget`."""

    name: str
    jobs: tuple[JobSummary, ...] = ()
    budget: Budget | None = None

    @property
    def models(self) -> list[JobSummary]:
        return [job for job in self.jobs if job.model]

    @property
    def proposals(self) -> list[JobSummary]:
        return [job for job in self.jobs if job.is_open]

    def __str__(self) -> str:
        lines = [super().__str__()]
        if budget := self.budget:
            lines.append(
                f"Budget: epsilon {budget.spent:.2f} of {budget.limit:g} is spent, which leaves "
                f"room for a job of {budget.left:.2f}"
            )
        return "\n".join([*lines, *map(str, self.proposals)])


def listing(jobs: Iterable[JobSummary], *, otherwise: str) -> str:
    return "\n".join(map(str, jobs)) or otherwise


def find[Value](start: str, known: Mapping[str, Value], *, listed_by: str) -> Value:
    """The one of `known` whose fingerprint begins with `start`."""
    start = start.strip().lower()
    found = [value for fingerprint, value in known.items() if fingerprint.startswith(start)]
    if len(found) == 1 and len(start) >= _SHORTEST_ID:
        return found[0]
    problem = "Give more of the fingerprint than" if found else "Nothing here has the ID"
    raise MmsubError(f"{problem} {start!r}. `{listed_by}` lists the IDs.")
