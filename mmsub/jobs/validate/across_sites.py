"""The results of a validation across hospitals, which come from totals alone."""

from dataclasses import asdict
from pathlib import Path

from mmsub._util.files import write_json
from mmsub.assessment.calibration import ALL_NAME
from mmsub.federation.runner import Runner
from mmsub.jobs.validate import Totals
from mmsub.report.page import write_page
from mmsub.report.summary import headline


def write_totals(out: Path, runner: Runner, totals: Totals) -> str:
    """Write `metrics.json` and `report.html`, and return the result in a sentence."""
    study, sites, fused = (
        runner.agreement.study,
        list(runner.roster.cards),
        totals.figures[ALL_NAME],
    )
    terms = {"study": study.name, "sites": sites, "privacy": study.privacy.model_dump()}
    write_json(out / "metrics.json", {**terms, "model": runner.agreement.model, **asdict(totals)})
    write_page(
        out / "report.html",
        "validation_totals",
        study=study,
        sites=sites,
        totals=totals,
        fused=fused,
    )
    return headline(fused)
