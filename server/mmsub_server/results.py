"""Writing what a training made."""

from pathlib import Path
from typing import Any

from mmsub.files import write_json
from mmsub.report.study import write_report
from mmsub.run_state import save_state
from mmsub_server.stages import Outcome

OUTPUTS = ("model", "state", "run.json", "report.html")


def write_results(outcome: Outcome, out: Path, **for_report: Any) -> None:
    """`for_report` is what a simulation adds to the report."""
    outcome.model.save(out / "model")
    save_state(out / "state", outcome.model.study, outcome.models)
    write_json(out / "run.json", outcome.record)
    counts = outcome.training.inventory.modality_classes
    write_report(
        out / "report.html", outcome.model, outcome.record, counts, outcome.assessment, **for_report
    )
