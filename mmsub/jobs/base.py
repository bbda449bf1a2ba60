"""What every job provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from mmsub.federation.runner import Runner
from mmsub.privacy.accounting import Releases
from mmsub.study import Study


class Job[Result](ABC):
    """The coordinator runs it, and each site works out from it what it may be asked."""

    @abstractmethod
    def releases(self, study: Study, modalities: Iterable[str]) -> Releases:
        """What it releases under differential privacy. Raises if the study cannot be private."""

    @abstractmethod
    def most_rounds(self, study: Study) -> int:
        """The most round trips that `run` can take. Sites refuse more."""

    @abstractmethod
    def run(self, runner: Runner) -> Result: ...
