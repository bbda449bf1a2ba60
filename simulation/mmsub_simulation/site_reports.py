"""Each simulated hospital's own report, as it would write it to its disk."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.files import replacing
from mmsub._util.progress import progress
from mmsub.data.cohort import Cohort
from mmsub.jobs.train.site_results import site_results
from mmsub.jobs.train.stages import Outcome
from mmsub.report.page import write_site_report
from mmsub_simulation.hospitals import POOLED, split_into_sites

SITES = "sites"
_LONGEST_NAME = 50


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
        for (name, own), folder_name in zip(sites.items(), folder_names(sites), strict=True):
            rows = site_of == name
            folds = None if alone_folds is None else alone_folds[rows]
            results = site_results(
                name, outcome.model, own, federated[rows], folds=folds, patients=patients
            )
            write_site_report(folder / folder_name, results, cross_validated=cross_validated)
            advance()


def folder_names(sites: Iterable[str]) -> list[str]:
    """Letters, digits and hyphens only, and distinct on a disk that ignores case."""
    taken: dict[str, None] = {}
    for site in sites:
        name = stem = re.sub(r"[\W_]+", "-", site.casefold())[:_LONGEST_NAME].strip("-") or "site"
        number = 1
        while name in taken:
            name = f"{stem}-{(number := number + 1)}"
        taken[name] = None
    return list(taken)
