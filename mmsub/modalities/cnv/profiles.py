"""One sample's copy number as segments along the genome."""

from dataclasses import dataclass

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.modalities.cnv.scale import Scale

_FURTHEST_SEGMENT = 5_000_000


@dataclass(frozen=True)
class Profile:
    """One sample's segments in the genome's order. `starts` and `ends` are places.

    Attributes:
        weights: Each segment's probes, or its length where the file has no such count.
    """

    starts: Integers
    ends: Integers
    values: Floats
    weights: Floats

    @property
    def lengths(self) -> Integers:
        return self.ends - self.starts + 1

    def take(self, chosen: Mask) -> Profile:
        return Profile(*(array[chosen] for array in vars(self).values()))

    def median(self) -> float:
        order = np.argsort(self.values)
        below = self.weights[order].cumsum()
        return float(self.values[order[np.searchsorted(below, below[-1] / 2)]])

    def nearest(self, places: Integers) -> tuple[Integers, Mask]:
        """The segment nearest each place, and whether it is near enough to speak for it."""
        found = np.searchsorted((self.ends[:-1] + self.starts[1:]) // 2, places)
        gaps = np.maximum(self.starts[found] - places, places - self.ends[found])
        return found, gaps <= _FURTHEST_SEGMENT

    def log2_ratios(self, scale: Scale) -> Floats:
        """Centred on the sample's median."""
        if scale == "log2":
            return self.values - self.median()
        plain = np.array([*self.values, self.median()])
        if scale == "log2_plus_1":
            plain = 2 ** plain.clip(max=64) - 1
        ratios = plain[:-1] / plain[-1]
        # Copies are the tumour cells' alone. In a measured ratio, other cells hide about half.
        return np.log2((ratios + 1) / 2 if scale == "absolute" else ratios.clip(1e-3))
