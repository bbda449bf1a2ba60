"""One class's scores as a normal curve, fitted to a histogram that is mostly noise.

A rare class has twenty patients, and the noise hides the two that a conformal quantile rests on.
All twenty still show where the curve lies. A score is the log-odds of the class's probability.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from mmsub._util.arrays import Floats

CUTS = np.linspace(-7.5, 7.5, 13)
MIDDLES = np.linspace(-8.125, 8.125, 14)
# The curves that are weighed, in deviations from what is expected of a calibrated model.
_GAINS, _SPREADS = (
    a.ravel() for a in np.meshgrid(np.linspace(-3, 2.5, 45), np.linspace(-3, 4, 15))
)
# A class's own patients score this far above its share's log-odds, within a factor of e or so.
_USUAL_GAIN = 1.5
_USUAL_SPREAD, _SPREAD_DOUBT, _SPREAD_GROWTH = 1.15, 0.25, 0.15
# How far a bin's true count may lie from the curve's, as a share of it.
_MISFIT = 0.15
# Up to this doubt about a quantile, coverage errs about as often each way.
_USUAL_DOUBT = 1.6
_NORMAL = np.linspace(-6, 6, 1201)
_NORMAL_SHARES = np.array([NormalDist().cdf(value) for value in _NORMAL])


def logistic(scores: Floats) -> Floats:
    return 1 / (1 + np.exp(-scores))


@dataclass(frozen=True)
class Curves:
    """Normal curves, each with its posterior probability."""

    means: Floats
    spreads: Floats
    weights: Floats

    def below(self, scores: Floats) -> Floats:
        """Curves by scores: the share of the class's patients who score lower."""
        standard = (scores - self.means[:, None]) / self.spreads[:, None]
        return np.interp(standard, _NORMAL, _NORMAL_SHARES)

    def bins(self) -> Floats:
        return np.diff(self.below(CUTS), prepend=0, append=1)

    def quantile(self, share: float, *, caution: float = 0) -> float:
        """The score that this share of the class lies below, less `caution` times the doubt."""
        each = self.means + self.spreads * NormalDist().inv_cdf(share)
        mean = self.weights @ each
        doubt = math.sqrt(self.weights @ (each - mean) ** 2)
        return float(mean - max(doubt - _USUAL_DOUBT, caution * doubt))


def fit_curves(
    histogram: Floats, *, deviation: float, patients: float, share: float, sharpness: float
) -> Curves:
    """Weigh the curves by the histogram, whose bins each have noise of `deviation`.

    Args:
        patients: About how many the class has, which is `share` of all.
        sharpness: The factor that would calibrate the scores.
    """
    gains = _USUAL_GAIN * np.exp(_GAINS)
    spreads = _USUAL_SPREAD * gains**_SPREAD_GROWTH * np.exp(_SPREAD_DOUBT * _SPREADS)
    means = math.log(share / (1 - share)) + gains
    expected = Curves(means / sharpness, spreads / sharpness, np.ones(len(means))).bins()
    variances = deviation**2 + patients * expected + (_MISFIT * patients * expected) ** 2
    residuals = histogram - patients * expected
    # The number of patients is noisy too, and is integrated out.
    precision = (expected**2 / variances).sum(axis=1) + (2 * deviation) ** -2
    explained = (expected * residuals / variances).sum(axis=1) ** 2 / precision
    misfit = (residuals**2 / variances + np.log(variances)).sum(axis=1) - explained
    evidence = -(_GAINS**2 + _SPREADS**2 + misfit + np.log(precision)) / 2
    weights = np.exp(evidence - evidence.max())
    return Curves(means / sharpness, spreads / sharpness, weights / weights.sum())
