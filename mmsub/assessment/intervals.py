"""95% intervals that keep their promise at one hospital's size, and under noise.

tests/assessment/test_intervals.py measures how often each holds the truth.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmsub._util.arrays import Floats

Z = 1.96
# The loss of a confident miss, which a small cohort may not happen to hold.
_UNSEEN_LOSS = 4
_CANDIDATE_AUCS = np.linspace(0, 1, 2001)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def interval(self) -> list[float]:
        return [self.low, self.high]


def _share(value: float, low: float, high: float) -> Estimate:
    return Estimate(float(value), float(np.clip(low, 0, value)), float(np.clip(high, value, 1)))


def proportion(hits: float, misses: float, noise: tuple[float, float] = (0, 0)) -> Estimate:
    """Agresti and Coull's interval, widened by the variances of the noise in the two counts."""
    hits, misses = max(float(hits), 0), max(float(misses), 0)
    patients = hits + misses + 4
    centre = (hits + 2) / patients
    from_noise = (noise[0] * (1 - centre) ** 2 + noise[1] * centre**2) / patients**2
    reach = Z * (centre * (1 - centre) / patients + from_noise) ** 0.5
    return _share(
        hits / (hits + misses) if hits + misses else centre, centre - reach, centre + reach
    )


def mean_of_shares(estimates: Sequence[Estimate], count: int) -> Estimate | None:
    """The mean of `count` independent shares, of which those without an estimate could be anything.

    As in Zou and Donner's MOVER, each side's margins add up in squares. A share of 0 or 1 has no
    margin on one side, so every margin is at least half of its interval.
    """
    if not estimates:
        return None
    values, lows, highs = np.array(estimates).T
    below, above = (
        np.linalg.norm(np.maximum(abs(values - ends), (highs - lows) / 2)) for ends in (lows, highs)
    )
    highest = values.sum() + above + count - len(values)
    return _share(values.mean(), (values.sum() - below) / count, highest / count)


def auc_from_counts(positives: Floats, negatives: Floats) -> Floats:
    """One class against the rest, from counts at rising scores on the last axis. A tie is half."""
    beaten = negatives.cumsum(axis=-1) - negatives / 2
    return np.vecdot(positives, beaten) / (positives.sum(axis=-1) * negatives.sum(axis=-1))


def aucs(
    positives: Floats, negatives: Floats, noise: tuple[float, float] = (0, 0)
) -> tuple[list[Estimate], Estimate | None]:
    """Each row's AUC, and their mean. `noise` is the variance in a cell of each kind of count."""
    if not len(positives):
        return [], None
    found, variances = zip(
        *(_auc(*row, noise) for row in zip(positives, negatives, strict=True)), strict=True
    )
    # Totals do not show how the classes' AUCs move together. Each patient is a positive once, and
    # a miss counts again as another class's negative, so those two sides are taken to move as one.
    deviations = np.sqrt(np.array(variances) + 1e-12)
    joint = np.linalg.norm(deviations, axis=0).sum() / np.linalg.norm(deviations, axis=1).sum()
    value, low, high = np.mean(found, axis=0)
    joint = min(joint, 1)
    return list(found), _share(value, value - joint * (value - low), value + joint * (high - value))


def _auc(
    positives: Floats, negatives: Floats, noise: tuple[float, float]
) -> tuple[Estimate, list[float]]:
    """The wider of DeLong's interval and Newcombe's, with DeLong's variance from each side.

    DeLong's shrinks to nothing when a few patients happen to be in order. Newcombe's takes its
    variance from the AUC in question, not from the patients.
    """
    auc = float(np.clip(auc_from_counts(positives, negatives), 0, 1))
    sizes = positives.sum(), negatives.sum()
    beaten = ((negatives.cumsum() - negatives / 2) / sizes[1]).clip(0, 1)
    beating = (1 - (positives.cumsum() - positives / 2) / sizes[0]).clip(0, 1)
    variances = [
        float((counts.clip(0) + added) @ (share - auc) ** 2 / size**2)
        for counts, share, added, size in zip(
            (positives, negatives), (beaten, beating), noise, sizes, strict=True
        )
    ]
    reach, truth = Z * sum(variances) ** 0.5, _CANDIDATE_AUCS
    spread = 1 + max(sum(sizes) / 2 - 1, 0) * ((1 - truth) / (2 - truth) + truth / (1 + truth))
    fits = (truth - auc) ** 2 <= Z**2 * truth * (1 - truth) * spread / np.prod(sizes)
    low, high = truth[fits].min(initial=auc - reach), truth[fits].max(initial=auc + reach)
    return _share(auc, low, high), variances


def mean_loss(sums: Floats, patients: float) -> Estimate:
    """Losses are skewed, so the interval is on a log scale. Its top allows for one more miss."""
    total, squares = sums

    def end(total: float, squares: float, patients: float, side: int) -> float:
        variance = max(squares / total**2 - 1 / patients, 0) if total else 0
        return float(total / patients * np.exp(side * Z * variance**0.5))

    with_a_miss = end(total + _UNSEEN_LOSS, squares + _UNSEEN_LOSS**2, patients + 1, 1)
    high = max(with_a_miss, end(total, squares, patients, 1))
    return Estimate(float(total / patients), end(total, squares, patients, -1), high)
