"""Adding up runs for one patient, when each run may be chosen after seeing the last.

Runs of Gaussian releases add by mu squared, and stopping at a fixed total is sound however they
were chosen (Smith and Thakurta, 2022). No such rule holds with sampling (arXiv 2602.06756), so a
sampled run, and every run before it, adds the epsilon that was approved before it began.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from mmsub.privacy.accounting import gaussian_epsilon, gaussian_mu
from mmsub.study.schema import LEAST_EPSILON

# Converting to mu and back rounds.
ROUNDING = 1e-6


class Charge(NamedTuple):
    """One run's part in a patient's budget.

    Attributes:
        mu: What its releases have spent. None where they are not known to be Gaussian.
        is_total: Whether `epsilon` stands for all that came before too.
    """

    epsilon: float
    delta: float
    mu: float | None = None
    is_total: bool = False

    @classmethod
    def in_full(cls, epsilon: float, delta: float, *, sampled: bool) -> Charge:
        return cls(epsilon, delta, None if sampled else gaussian_mu(epsilon, delta))


class Spent(NamedTuple):
    """`settled` adds plainly. The Gaussian runs since then have the rest."""

    settled: float = 0
    approved: float = 0
    mu: float = 0
    delta: float = 0

    @property
    def epsilon(self) -> float:
        return self.settled + (gaussian_epsilon(self.mu, self.delta) if self.mu else 0)

    def plus(self, charge: Charge) -> Spent:
        if charge.is_total:
            return Spent(max(charge.epsilon, self.epsilon))
        if charge.mu == 0:
            return self
        if charge.mu is None:
            return Spent(self.settled + self.approved + charge.epsilon)
        approved, mu = self.approved + charge.epsilon, math.hypot(self.mu, charge.mu)
        return Spent(self.settled, approved, mu, max(self.delta, charge.delta))

    def left(self, budget: float, delta: float) -> float:
        """The largest epsilon of one more run without sampling, rounded down. 0 if none fits."""
        delta = max(self.delta, delta)
        room = gaussian_mu(max(budget - self.settled, 0), delta) ** 2 - self.mu**2
        epsilon = gaussian_epsilon(math.sqrt(max(room, 0)), delta) + ROUNDING / 2
        return math.floor(100 * epsilon) / 100 if epsilon >= LEAST_EPSILON else 0


def add_up(charges: Iterable[Charge]) -> Spent:
    """From the oldest."""
    spent = Spent()
    for charge in charges:
        spent = spent.plus(charge)
    return spent
