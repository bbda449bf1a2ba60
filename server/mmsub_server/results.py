"""Writing what a training made."""

from pathlib import Path

from mmsub.files import write_json
from mmsub.run_state import save_state
from mmsub_server.stages import Outcome

OUTPUTS = ("model", "state", "run.json")


def write_results(outcome: Outcome, out: Path) -> None:
    outcome.model.save(out / "model")
    save_state(out / "state", outcome.model.study, outcome.models)
    write_json(out / "run.json", outcome.record)
