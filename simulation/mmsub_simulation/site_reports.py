"""Each simulated hospital's own report, as it would write it to its disk."""

from pathlib import Path

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.files import replacing
from mmsub._util.progress import progress
from mmsub.data.cohort import Cohort
from mmsub.jobs.train.site_results import shared_by, site_results
from mmsub.jobs.train.stages import Outcome
from mmsub.report.page import file_names, write_site_report
from mmsub_simulation.hospitals import POOLED, split_into_sites

SITES = "sites"


def write_site_reports(
    out: Path,
    outcome: Outcome,
    cohort: Cohort,
    federated: Floats,
    *,
    alone_folds: Integers | None,
    cross_validated: bool,
) -> None:
    """`federated` holds the held-out probabilities of `cohort`, and NaN for the others."""
    sites, site_of = split_into_sites(cohort), np.array(cohort.sites or [POOLED] * len(cohort))
    patients = {name: len(inputs) for name, inputs in cohort.inputs.items()}
    with replacing(out / SITES) as folder, progress("Sites' reports", len(sites)) as advance:
        names = file_names(sites, otherwise="site")
        for (name, own), folder_name in zip(sites.items(), names, strict=True):
            rows = site_of == name
            folds = None if alone_folds is None else alone_folds[rows]
            results = site_results(
                name, outcome.model, own, federated[rows], folds=folds, patients=patients
            )
            # A site that the first fold held out is not on its roster.
            roster, study = outcome.training.roster, outcome.training.study
            shared = shared_by(name, roster, study) if name in roster.cards else "nothing"
            write_site_report(
                folder / folder_name, results, cross_validated=cross_validated, shared=shared
            )
            advance()
