"""The outer folds of an evaluation."""

from typing import Literal

import numpy as np

from mmsub._util.arrays import Integers
from mmsub._util.errors import MmsubError
from mmsub.data.cohort import Cohort, patient_hashes

type FoldsBy = Literal["patient", "site"]


def outer_folds(cohort: Cohort, *, folds: int, by: FoldsBy, seed: int) -> Integers:
    """Each patient's fold. By site, there are no more folds than sites."""
    if not 2 <= folds <= len(cohort):
        raise MmsubError(f"--folds must be from 2 to the number of patients, {len(cohort)}.")
    if by == "site":
        return _by_site(cohort, folds, seed)
    if by != "patient":
        raise MmsubError(f"Folds are by 'patient' or by 'site', not by {by!r}.")
    # Dealt class by class, so that every fold has the cohort's class shares.
    order = np.lexsort((patient_hashes(cohort.patients, seed=seed, purpose="outer"), cohort.labels))
    return np.argsort(order) % folds


def _by_site(cohort: Cohort, folds: int, seed: int) -> Integers:
    names, site_of, sizes = np.unique(cohort.sites or [], return_inverse=True, return_counts=True)
    if len(names) < 2:
        raise MmsubError("--by site needs two sites or more. Give the data file a site_column.")
    filled = np.zeros(min(folds, len(names)), dtype=int)
    fold_of_site = np.zeros(len(names), dtype=int)
    # Large sites go first, each to the emptiest fold. The seed reorders those of a like size.
    jitter = np.random.default_rng(seed).uniform(1, 2, len(names))
    for site in np.argsort(-sizes * jitter):
        fold_of_site[site] = filled.argmin()
        filled[fold_of_site[site]] += sizes[site]
    return fold_of_site[site_of]
