"""The job that trains a study's model. Importing it makes its questions known to a site."""

from collections.abc import Iterable
from dataclasses import dataclass

from mmsub.federation.runner import Runner
from mmsub.jobs.base import Job
from mmsub.jobs.train.plan import most_rounds, planned_releases
from mmsub.jobs.train.stages import Outcome, train
from mmsub.privacy.accounting import Releases
from mmsub.study import Study
from mmsub.trained.run_state import Earlier


@dataclass(frozen=True)
class Train(Job[Outcome]):
    """The models of an `earlier` run are taken as they are."""

    earlier: Earlier | None = None

    def releases(self, study: Study, modalities: Iterable[str]) -> Releases:
        return planned_releases(study, modalities)

    def most_rounds(self, study: Study) -> int:
        return most_rounds(study)

    def run(self, runner: Runner) -> Outcome:
        return train(runner, earlier=self.earlier)
