"""What to expect of a private training, before any privacy is spent."""

import math

import numpy as np

from mmsub.federation.agreement import SURVEY, TRAIN, VALIDATE
from mmsub.privacy.accounting import gaussian_mu
from mmsub.privacy.budget import Charge, Spent
from mmsub.privacy.policy import Policy
from mmsub.study.schema import Privacy

DEFAULT_BUDGET = Policy.model_fields["epsilon_budget"].default
# One job of each kind fits the default budget, since runs add up by their squared mu.
DEFAULT_EPSILON = {SURVEY: 1.0, TRAIN: 7.2, VALIDATE: 2.4}
# The macro-AUC that the noise cost on TCGA-BRCA, by patients times mu. See docs/figures.md.
_SIGNALS, _COSTS = (55, 145, 340, 620, 1450), (0.16, 0.065, 0.025, 0.015, 0.008)
# Of a report's accuracy: the variance that a patient adds, and the noise's at a mu of one.
_SAMPLING, _NOISE = 0.28, 26
_USUAL_SIZES = (100, 250, 1000)


def expectation(privacy: Privacy, *, patients: int, sites: int) -> str:
    """With `patients` in all. It holds for the default linear models."""
    honest = max(sites - privacy.colluding_sites, 1) if privacy.masks else 1
    mu = gaussian_mu(privacy.epsilon or DEFAULT_EPSILON[TRAIN], privacy.delta) * math.sqrt(
        honest / sites
    )
    signal = max(patients, 1) * mu
    if signal < _SIGNALS[0]:
        return (
            f"With {patients:,} patients in all, the noise would hide most of what there is to "
            "learn. Find more patients, or start from a public model with --prior."
        )
    cost = np.interp(math.log(signal), np.log(_SIGNALS), _COSTS)
    reach = 196 * math.sqrt(_SAMPLING / patients + _NOISE / signal**2)
    return (
        f"With {patients:,} patients in all, expect the noise to cost about {cost:.2f} of "
        f"macro-AUC, and the report to give the accuracy to within {reach:.0f} points."
    )


def caveat(privacy: Privacy, *, sites: int) -> str:
    return (
        f"That is for epsilon {privacy.epsilon or DEFAULT_EPSILON[TRAIN]:g}, {sites} "
        f"site{'s' * (sites != 1)} and linear models, as measured on TCGA-BRCA. Networks lose "
        "more, a prior loses less, and another task may differ."
    )


def what_is_left(privacy: Privacy, *, sampled: bool) -> str:
    """For whoever does not know the sites' policies and ledgers."""
    charge = Charge.in_full(
        privacy.epsilon or DEFAULT_EPSILON[TRAIN], privacy.delta, sampled=sampled
    )
    start = f"Of a fresh default budget of {DEFAULT_BUDGET}, this job"
    if charge.epsilon > DEFAULT_BUDGET:
        return f"{start} needs more than all. Each site would have to raise epsilon_budget."
    if left := Spent().plus(charge).left(DEFAULT_BUDGET, privacy.delta):
        return f"{start} leaves room for one more of epsilon {left:g} on the same patients."
    return f"{start} leaves nothing for the same patients. New ones have a budget of their own."


def for_usual_sizes(privacy: Privacy, *, sites: int) -> list[str]:
    """For a coordinator, who cannot know the number of patients yet."""
    return [expectation(privacy, patients=size, sites=sites) for size in _USUAL_SIZES]
