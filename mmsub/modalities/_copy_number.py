"""What the two kinds of copy number have in common."""

from abc import abstractmethod

import numpy as np

from mmsub._util.arrays import Floats
from mmsub.study.plugins import Modality


class CopyNumber(Modality):
    @abstractmethod
    def _ranges(self) -> dict[str, tuple[float, float]]:
        """Each feature's name, with its lowest and highest value."""

    def columns_read(self) -> list[str]:
        return []

    def feature_names(self) -> list[str]:
        return list(self._ranges())

    def feature_ranges(self) -> Floats:
        return np.array(list(self._ranges().values()), dtype=np.float64)
