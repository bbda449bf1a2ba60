"""A whole study on synthetic hospitals."""

from pathlib import Path

from mmsub.files import check_outputs, replacing
from mmsub_server.results import OUTPUTS
from mmsub_server.stages import Outcome
from mmsub_simulation.simulation import simulate
from mmsub_simulation.synthetic.study import write_study


def demo(out: Path | str = "mmsub-demo", *, overwrite: bool = False) -> Outcome:
    """Write synthetic hospitals' files to `out/data`, and train on them as `simulate` does."""
    out = Path(out)
    check_outputs((out / name for name in ("data", *OUTPUTS)), overwrite=overwrite)
    with replacing(out / "data") as folder:
        study, data = write_study(folder)
    return simulate(out / "data" / study.name, out / "data" / data.name, out, overwrite=overwrite)
