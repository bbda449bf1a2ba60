"""Finding each combination's sharpness in one round trip, from sums on a grid."""

from typing import TYPE_CHECKING

import numpy as np

from mmsub.assessment.scoring import HeldOutQuestion
from mmsub.types import Arrays, Floats, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study

_GRID = np.geomspace(1 / 16, 16, 33)
# Precisions of the logarithm of the sharpness. Three patients carry about one unit.
_PULL_TO_ONE, _PULL_TO_SHARED = 4, 10


class LossSlopes(HeldOutQuestion):
    """At each sharpness: the slope of the log-loss, and the confidence. Also the right calls."""

    def shapes(self, study: "Study") -> Shapes:
        count = len(self.combinations)
        return {"slopes": (count, len(_GRID)), "confidence": (count, len(_GRID)), "right": (count,)}

    def answer(self, site: "Site") -> Arrays:
        sums = {name: np.zeros(shape) for name, shape in self.shapes(site.study).items()}
        for row, combination in enumerate(self.combinations):
            logits, labels, _ = self.scored(site, combination)
            if not len(labels):
                continue
            gaps = logits.T - logits.max(axis=1)
            odds = np.exp(_GRID[:, None, None] * gaps)
            confidence = 1 / odds.sum(axis=1)
            expected = np.vecdot((odds * gaps).sum(axis=1), confidence)
            sums["slopes"][row] = expected - gaps[labels, np.arange(len(labels))].sum()
            sums["confidence"][row] = confidence.sum(axis=1)
            sums["right"][row] = (logits.argmax(axis=1) == labels).sum()
        return sums


def least_loss(slopes: Floats) -> Floats:
    """The first row is for all patients, and the others are pulled towards its sharpness."""

    def root(row: Floats, start: float, pull: float) -> float:
        return _where(row + pull * np.log(_GRID / start) / _GRID, 0)

    shared = root(slopes[0], 1, _PULL_TO_ONE)
    return np.array([shared, *(root(row, shared, _PULL_TO_SHARED) for row in slopes[1:])])


def matching(confidence: Floats, right: Floats) -> Floats:
    """The sharpness at which each row's summed confidence is its number of `right` calls."""
    return np.array([_where(*row) for row in zip(confidence, right, strict=True)])


def _where(rising: Floats, value: float) -> float:
    return float(np.exp(np.interp(value, np.maximum.accumulate(rising), np.log(_GRID))))
