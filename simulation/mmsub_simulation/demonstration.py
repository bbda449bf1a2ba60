"""A whole study on synthetic hospitals."""

from pathlib import Path

from mmsub._util.files import check_outputs, replacing
from mmsub.jobs.train.stages import OUTPUTS, Outcome
from mmsub_simulation.simulation import simulate
from mmsub_simulation.synthetic.study import write_study


def demo(
    out: Path | str = "mmsub-demo",
    *,
    slides: bool = True,
    alone: bool = False,
    overwrite: bool = False,
) -> Outcome:
    """Write synthetic hospitals' files to `out/data`, and train on them as `simulate` does.

    Args:
        slides: Draw slide files and train on their patches and graphs, which needs the slides
            extra. Otherwise the image modality is ready features, and there is no graph.
        alone: Whether each hospital's report also compares with training alone.
    """
    out = Path(out)
    check_outputs((out / name for name in ("data", *OUTPUTS)), overwrite=overwrite)
    with replacing(out / "data") as folder:
        study, data = (out / "data" / path.name for path in write_study(folder, slides=slides))
    if slides:
        from mmsub.slides.prepare import prepare_slides

        prepare_slides(study, data)
    return simulate(study, data, out, alone=alone, overwrite=overwrite)
