"""Training a study across the hospitals of one data file."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mmsub.data import DataLike
from mmsub.files import check_outputs
from mmsub.progress import progress
from mmsub.readers.cohort import read_cohort
from mmsub.run_state import load_earlier
from mmsub.study import StudyLike, load_study
from mmsub_server.results import OUTPUTS, write_results
from mmsub_server.stages import Outcome, train
from mmsub_simulation.hospitals import federate, open_gates


def simulate(
    study: StudyLike,
    data: DataLike,
    out: Path | str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    start_from: Path | str | None = None,
    overwrite: bool = False,
) -> Outcome:
    """Train across the sites in the data file's `site_column`, and write the results to `out`.

    Args:
        overrides: Study keys, such as `privacy.epsilon`, and their values.
        start_from: The folder of an earlier run. Its models are kept for the modalities that the
            study leaves unchanged, and only the others and the fusion are trained.
    """
    study = load_study(study, overrides)
    if out is not None:
        check_outputs((Path(out) / name for name in OUTPUTS), overwrite=overwrite)
    earlier = None if start_from is None else load_earlier(Path(start_from), study)
    gates = open_gates(study, read_cohort(study, data, for_training=True))
    with progress("Training") as advance:
        outcome = federate(gates, partial(train, earlier=earlier), on_round=partial(advance, 1))
    if out is not None:
        write_results(outcome, Path(out))
    return outcome
