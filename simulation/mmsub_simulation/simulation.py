"""Training a study across the hospitals of one data file."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mmsub._util.files import check_outputs
from mmsub._util.progress import progress
from mmsub.assessment.metrics import losses
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataLike
from mmsub.data.loading import read_cohort
from mmsub.federation.site import Site
from mmsub.jobs.train import Train
from mmsub.jobs.train.prior import load_prior
from mmsub.jobs.train.site_results import held_out_probabilities
from mmsub.jobs.train.stages import OUTPUTS, Outcome, reused_digests, write_results
from mmsub.learning.base import held_out_at
from mmsub.report.charts import logit_maps
from mmsub.report.privacy import deployment_needs
from mmsub.study import StudyLike, load_study
from mmsub.trained.calls import probabilities_without
from mmsub.trained.run_state import load_earlier
from mmsub_simulation.hospitals import POOLED, federate, open_gates
from mmsub_simulation.site_reports import SITES, write_site_reports


def simulate(
    study: StudyLike,
    data: DataLike,
    out: Path | str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    start_from: Path | str | None = None,
    prior: Path | str | None = None,
    alone: bool = False,
    overwrite: bool = False,
) -> Outcome:
    """Train across the sites in the data file's `site_column`, and write the results to `out`.

    Args:
        overrides: Study keys, such as `privacy.epsilon`, and their values.
        start_from: The folder of an earlier run. Its models are kept for the modalities that the
            study leaves unchanged, and only the others and the fusion are trained.
        prior: A model that was trained on public data, to start from and shrink toward.
        alone: Whether each hospital's report in `out` also compares with training alone.
    """
    study = load_study(study, overrides)
    if out is not None:
        check_outputs((Path(out) / name for name in (*OUTPUTS, SITES)), overwrite=overwrite)
    earlier = None if start_from is None else load_earlier(Path(start_from), study)
    start = None if prior is None else load_prior(prior, study)
    cohort = read_cohort(study, data, for_training=True)
    gates = open_gates(study, cohort, reused=reused_digests(earlier), prior=start)
    with progress("Training") as advance:
        outcome = federate(gates, Train(earlier, start).run, on_round=partial(advance, 1))
    if out is not None:
        _write(outcome, cohort, Path(out), alone=alone)
    return outcome


def _write(outcome: Outcome, cohort: Cohort, out: Path, *, alone: bool) -> None:
    study, roster = outcome.training.study, outcome.training.roster
    everyone = Site(POOLED, study, cohort)
    held_out = {name: model.held_out for name, model in outcome.models.items()}
    fused = held_out_probabilities(everyone, outcome.model, held_out)
    of_patients: dict[str, Any] = {}
    # These come from single patients with no noise, and a private report must hold none of that.
    if study.privacy.epsilon is None:
        tested = held_out_at(everyone, held_out)
        own, without = fused[tested.rows], probabilities_without(outcome.model, tested.outputs)
        of_patients["maps"] = logit_maps(tested.outputs, own, tested.labels, study.classes)
        of_patients["losses"] = losses(tested.labels, own, without)
    write_results(outcome, out, needs=deployment_needs(study, roster), **of_patients)
    folds = everyone.folds if alone else None
    write_site_reports(out, outcome, cohort, fused, alone_folds=folds, cross_validated=False)
