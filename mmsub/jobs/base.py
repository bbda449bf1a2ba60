"""What every job provides, and the plan that both ends work out from an agreement."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from mmsub import jobs
from mmsub._util.errors import MmsubError
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.question import Kinds, Noise
from mmsub.federation.runner import Runner
from mmsub.federation.site import Site
from mmsub.privacy.accounting import Releases, plan_noise
from mmsub.privacy.budget import Charge
from mmsub.study import Study

MAX_BYTES = 2 << 30
# Room for the largest private network, or a prior's matrix for 2,560 features, twice.
BYTES_PER_MODEL = 128 << 20


class Job[Result](ABC):
    """The coordinator runs it, and each site works out from it what it may be asked.

    The job `x` is the class `JOB` of the module `mmsub.jobs.x`, built with no arguments.
    """

    @abstractmethod
    def purpose(self, study: Study) -> str:
        """A sentence for the person who approves it."""

    @abstractmethod
    def questions(self, study: Study) -> Kinds:
        """The kinds of question that `run` asks. Sites refuse any other."""

    @abstractmethod
    def releases(self, study: Study, modalities: Iterable[str]) -> Releases:
        """What it releases under differential privacy. Raises if the study cannot be private.

        `modalities` are those that a site holds and whose models are not reused.
        """

    @abstractmethod
    def most_rounds(self, study: Study) -> int:
        """The most round trips that `run` can take. Sites refuse more."""

    @abstractmethod
    def run(self, runner: Runner) -> Result: ...

    def conclude(  # noqa: B027
        self, agreement: Agreement, folder: Path, open_site: Callable[[], Site]
    ) -> None:
        """A site's own work on its patients, once the coordinator can no longer time it.

        It starts from what questions have kept in `folder`, and may be called again.
        """


def job_names() -> list[str]:
    modules = pkgutil.iter_modules(jobs.__path__)
    found = {m.name: importlib.import_module(f"{jobs.__name__}.{m.name}") for m in modules}
    return [name for name, module in found.items() if hasattr(module, "JOB")]


def job_of(agreement: Agreement) -> Job:
    try:
        return importlib.import_module(f"{jobs.__name__}.{agreement.job}").JOB()
    except ModuleNotFoundError, AttributeError:
        if agreement.job in job_names():
            raise
    raise MmsubError(f"This mmsub has no job {agreement.job!r}. Install the coordinator's version.")


class Plan:
    """All that the sites of `roster` answer under an agreement. No message can change it."""

    def __init__(self, agreement: Agreement, roster: Roster | None = None) -> None:
        self.agreement = agreement
        self.roster = roster or Roster(agreement)
        self.job = job_of(agreement)
        self.kinds = {kind.__name__: kind for kind in self.job.questions(agreement.study)}
        self.most_rounds = self.job.most_rounds(agreement.study)

    @cached_property
    def releases(self) -> Releases:
        """By name. Empty without differential privacy."""
        study = self.agreement.study
        if study.privacy.epsilon is None:
            return {}
        held = (name for name in study.modalities if self.roster.holders((name,)))
        return self.job.releases(study, [n for n in held if n not in self.agreement.reused])

    @cached_property
    def charge(self) -> Charge | None:
        """What the whole of it takes from a patient's budget. None without differential privacy."""
        privacy = self.agreement.study.privacy
        if privacy.epsilon is None:
            return None
        return Charge.in_full(privacy.epsilon, privacy.delta, sampled=self.is_sampled)

    @property
    def most_bytes(self) -> int:
        """Of the arrays that a round refers to. Only a network trained without noise is large."""
        study = self.agreement.study
        if study.privacy.epsilon is None or (self.agreement.reused and study.uses_networks):
            return MAX_BYTES
        return BYTES_PER_MODEL * (len(study.modalities) + 1)

    @property
    def is_sampled(self) -> bool:
        return any(release.rate < 1 for release in self.releases.values())

    @cached_property
    def noise(self) -> dict[str, Noise]:
        """For each release, such that all of them together stay within the study's budget."""
        privacy = self.agreement.study.privacy
        if privacy.epsilon is None:
            return {}
        return plan_noise(self.releases, epsilon=privacy.epsilon, delta=privacy.delta)
