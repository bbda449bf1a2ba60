"""The job that asks whether a study is feasible, before its hospitals commit to a training."""

from collections.abc import Callable, Iterable
from pathlib import Path

from mmsub._util.arrays import Arrays
from mmsub._util.errors import MmsubError
from mmsub.federation.agreement import Agreement
from mmsub.federation.question import Kinds, Steps, ask, together
from mmsub.federation.runner import Runner
from mmsub.federation.site import Site
from mmsub.jobs.base import Job, Plan
from mmsub.jobs.survey.questions import SurveyCounts, SurveyTotals, SurveyValues, fields_of
from mmsub.jobs.survey.results import Findings, write_own_comparison
from mmsub.learning.training import LayoutBits, agree_on_layouts, total_deviation
from mmsub.privacy.accounting import Release, Releases
from mmsub.study import Study

_COUNTS_SHARE = 0.4
# A modality with fields has many more numbers to share its part among.
_WEIGHT_OF_FIELDS = 12


class Survey(Job[Findings]):
    def purpose(self, study: Study) -> str:
        return (
            f"A survey for {study.name} counts patients by class and modality, and by the value of "
            "each clinical field. Nothing is trained. The coordinator gets totals over all sites, "
            "and this site gets a report on how its own values compare."
        )

    def questions(self, study: Study) -> Kinds:
        return (LayoutBits, SurveyCounts, SurveyValues, SurveyTotals)

    def releases(self, study: Study, modalities: Iterable[str]) -> Releases:
        weights = {name: _WEIGHT_OF_FIELDS if fields_of(study, name) else 1 for name in modalities}
        return {"counts": Release("all", _COUNTS_SHARE)} | {
            f"values.{name}": Release("all", (1 - _COUNTS_SHARE) * weight / sum(weights.values()))
            for name, weight in weights.items()
        }

    def most_rounds(self, study: Study) -> int:
        return 4

    def run(self, runner: Runner) -> Findings:
        study, noise = runner.agreement.study, Plan(runner.agreement, runner.roster).noise
        held = [name for name in study.modalities if runner.roster.holders((name,))]
        widths = runner.run("layouts", together({name: _width(name) for name in held}))

        def count(question: SurveyCounts | SurveyValues) -> Steps[tuple[Arrays, float]]:
            total, scale, deviation = (yield from ask(question)), question.scale(study), 0.0
            if question.noise:
                (scope,) = question.scopes()
                deviation = total_deviation(study, runner.roster, question.noise, scope.modalities)
            return {name: values / scale for name, values in total.items()}, deviation / scale

        # Each has a round of its own, so that a site can be lost in the first.
        counts, deviation = runner.run("counts", count(SurveyCounts(noise=noise.get("counts"))))
        work = {
            name: count(SurveyValues(modality=name, noise=noise.get(f"values.{name}")))
            for name in held
        }
        found = runner.run("values", together(work))
        values = {name: own for name, (own, _) in found.items()}
        deviations = {name: own for name, (_, own) in found.items()}
        runner.run("delivery", ask(SurveyTotals.of(values, deviations)))
        sites = {name: card.modalities for name, card in runner.roster.cards.items()}
        return Findings(sites, widths, counts["patients"], deviation, values, deviations)

    def conclude(self, agreement: Agreement, folder: Path, open_site: Callable[[], Site]) -> None:
        write_own_comparison(folder, open_site)


def _width(modality: str) -> Steps[int | None]:
    """None where the sites' features differ, which is a finding here and no fault."""
    try:
        return (yield from agree_on_layouts([modality]))[modality].width
    except MmsubError:
        return None


JOB = Survey
