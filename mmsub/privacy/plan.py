"""Sharing a study's one budget among all that a training releases."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from mmsub.federation.question import Group, Noise
from mmsub.privacy.accounting import epsilon_spent

_BISECTIONS = 12


@dataclass(frozen=True)
class Release:
    """`steps` noisy sums over a group, which together take `share` of that group's budget."""

    group: Group
    share: float
    steps: int = 1
    rate: float = 1.0

    def noise(self, budget: float) -> Noise:
        """The noise that spends about this share of `budget`, a squared signal-to-noise ratio."""
        precision = budget * self.share / self.steps
        if self.rate < 1:
            # The central limit of sampled steps. The accountant checks the plan as a whole.
            precision = math.log1p(precision / self.rate**2)
        return Noise(group=self.group, multiplier=precision**-0.5, rate=self.rate)


Releases: TypeAlias = Mapping[str, Release]


def plan_noise(releases: Releases, *, epsilon: float, delta: float) -> dict[str, Noise]:
    """The least noise for each release with which all of them stay within the budget."""
    budget = _largest_budget(tuple(releases.values()), epsilon, delta)
    return {name: release.noise(budget) for name, release in releases.items()}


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
