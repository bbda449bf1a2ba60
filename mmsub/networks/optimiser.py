"""Adam at the coordinator, on one piece of the weights."""

import numpy as np

from mmsub.types import Floats

_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.99
# Well above the rounding of a mean, which would otherwise move weights that no site has changed.
_SMALLEST_SCALE = 1e-6


class ServerAdam:
    def __init__(self, size: int, *, learning_rate: float) -> None:
        self._learning_rate = learning_rate
        self._mean = np.zeros(size, np.float32)
        self._squares = np.zeros(size, np.float32)
        self._steps = 0

    def step(self, change: Floats) -> Floats:
        """What to add to the weights, given the direction in which they should move."""
        self._steps += 1
        self._mean += (1 - _MOMENTUM) * (change - self._mean)
        self._squares += (1 - _SQUARES_MOMENTUM) * (change**2 - self._squares)
        scale = np.sqrt(self._squares / (1 - _SQUARES_MOMENTUM**self._steps)) + _SMALLEST_SCALE
        return self._learning_rate / (1 - _MOMENTUM**self._steps) * self._mean / scale
