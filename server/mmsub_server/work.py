"""What differs between the kinds of job at a coordinator: their inputs and results."""

from collections.abc import Callable
from pathlib import Path

from mmsub.assessment.calibration import ALL_NAME
from mmsub.federation.agreement import SURVEY, TRAIN, VALIDATE, Agreement, Roster
from mmsub.federation.runner import Runner
from mmsub.jobs.survey import Survey
from mmsub.jobs.survey.results import write_survey
from mmsub.jobs.train import Train, stages
from mmsub.jobs.train.checks import held_modalities
from mmsub.jobs.train.prior import load_prior
from mmsub.jobs.validate import Validate
from mmsub.jobs.validate.across_sites import write_totals
from mmsub.report.summary import headline
from mmsub.trained.model_folder import load_model
from mmsub.trained.run_state import load_earlier
from mmsub_server.folder import CoordinatorFolder

OUTPUTS = {
    SURVEY: ("survey.json", "report.html"),
    TRAIN: stages.OUTPUTS,
    VALIDATE: ("metrics.json", "report.html"),
}

# Writes a job's results into a folder, and returns them in a sentence.
type Write = Callable[[Path], str]
type Work = Callable[[Runner], Write]


def work_for(coordinator: CoordinatorFolder, agreement: Agreement, start_from: Path | None) -> Work:
    """Loads the job's inputs now, so that a fault in them shows before any site is asked."""
    study = agreement.study

    def survey(runner: Runner) -> Write:
        findings = Survey().run(runner)
        return lambda out: write_survey(out, study, findings)

    def validate(runner: Runner) -> Write:
        totals = Validate(model).run(runner)
        return lambda out: write_totals(out, runner, totals)

    def train(runner: Runner) -> Write:
        outcome = Train(earlier, prior).run(runner)

        def write(out: Path) -> str:
            stages.write_results(outcome, out)
            return headline(
                outcome.assessment.figures[ALL_NAME], in_sample=study.is_tested_in_sample
            )

        return write

    if agreement.job == SURVEY:
        return survey
    if agreement.job == VALIDATE:
        model = load_model(coordinator.validated_folder(str(agreement.model)))
        return validate
    earlier = load_earlier(start_from, study) if start_from else None
    stages.check_reuse(agreement, earlier)
    prior = None
    if agreement.prior:
        prior = load_prior(coordinator.prior_folder(agreement.prior), study)
    return train


def check_roster(agreement: Agreement, roster: Roster) -> tuple[str, ...]:
    """The modalities that the job covers. Only a training needs all that the study requires."""
    study = agreement.study
    if agreement.job != TRAIN:
        held = {n: section for n, section in study.modalities.items() if roster.holders((n,))}
        study = study.model_copy(update={"modalities": held})
    return held_modalities(study, roster)
