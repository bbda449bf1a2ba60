"""Adding up noisy releases into one epsilon, and sharing one budget among releases."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from mmsub._util.extras import require_extras
from mmsub.federation.question import Noise
from mmsub.study.schema import Group

# How many times each kind of release was made.
type Spending = Mapping[Noise, int]
# Opacus's form: noise multiplier, sampling rate and number of steps.
type History = tuple[tuple[float, float, int], ...]
_EPSILON_STEP = 1e-9
# What Opacus may be off by, for sampled releases. It errs on the high side.
_EPSILON_ERROR = 0.005
# Less noise is past any budget that a study may set, and would exhaust the accountant's memory.
_LEAST_MULTIPLIER = 0.08
_BISECTIONS = 12
_LARGEST_EXPONENT = 700


def epsilon_spent(spending: Spending, *, delta: float) -> float:
    """The guarantee for the patient worst off: a patient is in training or held out, not both."""
    return max(_epsilon(history(spending, side), delta) for side in ("training", "held_out"))


def mu_spent(spending: Spending) -> float | None:
    """The same as the mu of Gaussian differential privacy. None if any release is sampled."""
    if any(noise.rate < 1 for noise in spending):
        return None
    sides = (history(spending, side) for side in ("training", "held_out"))
    return max((1 / multiplier for side in sides for multiplier, _, _ in side), default=0)


def epsilon_charged(spending: Spending, *, planned: float, delta: float) -> float:
    """What a run has cost, by itself, for part of a plan that costs `planned` as a whole.

    The coordinator chooses where to stop. Adding up what came before is sound then only without
    sampling, so the first sampled release is charged with the whole plan.
    """
    if any(noise.rate < 1 for noise in spending):
        return planned
    return min(epsilon_spent(spending, delta=delta), planned)


def history(spending: Spending, side: str) -> History:
    """The releases that cover a patient on one side of the split."""
    releases = {noise: steps for noise, steps in spending.items() if noise.group in ("all", side)}
    sampled = sorted((n.multiplier, n.rate, steps) for n, steps in releases.items() if n.rate < 1)
    # Gaussian releases without sampling compose exactly into one.
    precision = sum(steps / n.multiplier**2 for n, steps in releases.items() if n.rate == 1)
    return (*([(precision**-0.5, 1.0, 1)] if precision else []), *sampled)


@lru_cache(maxsize=4096)
def gaussian_epsilon(mu: float, delta: float) -> float:
    """The exact epsilon of a Gaussian release whose sensitivity is `mu` deviations of its noise.

    This inverts the closed form for delta (Balle and Wang, 2018), and rounds up.
    """
    low, high = 0.0, mu * (mu / 2 + math.sqrt(2 * math.log(1 / delta)))
    while high - low > _EPSILON_STEP:
        middle = (low + high) / 2
        low, high = (middle, high) if _gaussian_delta(mu, middle) > delta else (low, middle)
    return high


@lru_cache(maxsize=4096)
def gaussian_mu(epsilon: float, delta: float) -> float:
    """The inverse of `gaussian_epsilon`."""
    low, high = 0.0, math.sqrt(2 * epsilon) + 1
    while high - low > _EPSILON_STEP:
        middle = (low + high) / 2
        low, high = (low, middle) if _gaussian_delta(middle, epsilon) > delta else (middle, high)
    return low


def _gaussian_delta(mu: float, epsilon: float) -> float:
    first, second = (math.erfc((epsilon / mu + s * mu / 2) / math.sqrt(2)) / 2 for s in (-1, 1))
    return first - math.exp(min(epsilon, _LARGEST_EXPONENT)) * second


@lru_cache(maxsize=4096)
def _epsilon(releases: History, delta: float) -> float:
    if not releases:
        return 0.0
    if min(multiplier for multiplier, _, _ in releases) < _LEAST_MULTIPLIER:
        return math.inf
    if all(rate == 1 for _, rate, _ in releases):
        mu = math.sqrt(sum(steps / multiplier**2 for multiplier, _, steps in releases))
        return gaussian_epsilon(mu, delta)
    require_extras("Adding up sampled releases", "networks")
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = list(releases)
    with warnings.catch_warnings():
        # Opacus takes log(1 - rate) at a rate of 1, and remarks on orders that only size its grid.
        warnings.simplefilter("ignore")
        return float(accountant.get_epsilon(delta, eps_error=_EPSILON_ERROR))


@dataclass(frozen=True)
class Release:
    """`steps` noisy sums over a group, which together take `share` of that group's budget."""

    group: Group
    share: float
    steps: int = 1
    rate: float = 1.0

    def noise(self, budget: float, name: str = "") -> Noise:
        """The noise that spends about this share of `budget`, a squared signal-to-noise ratio."""
        precision = budget * self.share / self.steps
        if self.rate < 1:
            # The central limit of sampled steps. The accountant checks the plan as a whole.
            precision = math.log1p(precision / self.rate**2)
        return Noise(group=self.group, multiplier=precision**-0.5, rate=self.rate, release=name)


type Releases = Mapping[str, Release]


def plan_noise(releases: Releases, *, epsilon: float, delta: float) -> dict[str, Noise]:
    """The least noise for each release with which all of them stay within the budget."""
    budget = _largest_budget(tuple(releases.values()), epsilon, delta)
    return {name: release.noise(budget, name) for name, release in releases.items()}


@lru_cache
def _largest_budget(releases: tuple[Release, ...], epsilon: float, delta: float) -> float:
    def fits(budget: float) -> bool:
        spending: Counter[Noise] = Counter()
        for release in releases:
            spending[release.noise(budget)] += release.steps
        return epsilon_spent(spending, delta=delta) <= epsilon

    # Concentrated differential privacy gives a first guess that is a little too careful.
    tail = math.log(1 / delta)
    low = 2 * (math.sqrt(tail + epsilon) - math.sqrt(tail)) ** 2
    while not fits(low):
        low /= 2
    high = 2 * low
    while fits(high):
        low, high = high, 2 * high
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
