"""Adding up noisy releases into one epsilon, with Opacus."""

import math
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from mmsub.federation.question import Noise

# How many times each kind of release was made.
Spending: TypeAlias = Mapping[Noise, int]
# Opacus's form: noise multiplier, sampling rate and number of steps.
History: TypeAlias = tuple[tuple[float, float, int], ...]

_EPSILON_ERROR = 0.005
# Less noise is past any budget that a study may set, and would exhaust the accountant's memory.
_LEAST_MULTIPLIER = 0.08


def epsilon_spent(spending: Spending, *, delta: float) -> float:
    """The guarantee for the patient worst off: a patient is in training or held out, not both."""
    return max(_epsilon(history(spending, side), delta) for side in ("training", "held_out"))


def history(spending: Spending, side: str) -> History:
    """The releases that cover a patient on one side of the split."""
    releases = {noise: steps for noise, steps in spending.items() if noise.group in ("all", side)}
    sampled = sorted((n.multiplier, n.rate, steps) for n, steps in releases.items() if n.rate < 1)
    # Gaussian releases without sampling compose exactly into one.
    precision = sum(steps / n.multiplier**2 for n, steps in releases.items() if n.rate == 1)
    return (*([(precision**-0.5, 1.0, 1)] if precision else []), *sampled)


@lru_cache(maxsize=4096)
def _epsilon(releases: History, delta: float) -> float:
    if not releases:
        return 0.0
    if min(multiplier for multiplier, _, _ in releases) < _LEAST_MULTIPLIER:
        return math.inf
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = list(releases)
    with warnings.catch_warnings():
        # Opacus takes log(1 - rate) at a rate of 1, and remarks on orders that only size its grid.
        warnings.simplefilter("ignore")
        return float(accountant.get_epsilon(delta, eps_error=_EPSILON_ERROR))
