"""The job that trains a study's model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from mmsub.federation.agreement import Agreement
from mmsub.federation.question import Kinds
from mmsub.federation.runner import Runner
from mmsub.federation.site import Site
from mmsub.jobs.base import Job
from mmsub.jobs.train.checks import held_modalities, note_left_out
from mmsub.jobs.train.delivery import write_own_results
from mmsub.jobs.train.plan import most_rounds, planned_questions, planned_releases
from mmsub.jobs.train.prior import Prior
from mmsub.jobs.train.stages import Outcome, train
from mmsub.privacy.accounting import Releases
from mmsub.study import Study
from mmsub.trained.run_state import Earlier


@dataclass(frozen=True)
class Train(Job[Outcome]):
    """The models of an `earlier` run are taken as they are."""

    earlier: Earlier | None = None
    prior: Prior | None = None

    def purpose(self, study: Study) -> str:
        return (
            f"{study.name} trains a model to tell {', '.join(study.classes)} apart. The "
            "coordinator and every site get it."
        )

    def questions(self, study: Study) -> Kinds:
        return planned_questions(study)

    def releases(self, study: Study, modalities: Iterable[str]) -> Releases:
        return planned_releases(study, modalities)

    def most_rounds(self, study: Study) -> int:
        return most_rounds(study)

    def run(self, runner: Runner) -> Outcome:
        study = runner.agreement.study
        note_left_out(study, held_modalities(study, runner.roster))
        return train(runner, earlier=self.earlier, prior=self.prior)

    def conclude(self, agreement: Agreement, folder: Path, open_site: Callable[[], Site]) -> None:
        write_own_results(agreement, folder, open_site)


JOB = Train
