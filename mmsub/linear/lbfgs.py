"""L-BFGS on many convex problems at once, with one evaluation of each per round trip."""

from collections.abc import Callable

import numpy as np

from mmsub.types import Floats, Mask

_MEMORY = 40


class Solver:
    """Evaluate the objectives at `trial`, hand them to `update`, and repeat.

    Arrays have one row for each problem. A line search would cost round trips, so a step that
    raises the loss is not taken: it still teaches the curvature, and the next step is shorter.
    """

    def __init__(self, start: Floats) -> None:
        self.best = start
        self.trial = start
        self.loss = np.full(len(start), np.inf)
        # Twice the fall in the loss that is still to come, by the solver's own estimate.
        self.decrement = np.full(len(start), np.inf)
        self._gradient = np.zeros_like(start)
        self._step = np.ones(len(start))
        self._pairs: list[tuple[Floats, Floats, Floats]] = []

    def update(
        self, loss: Floats, gradient: Floats, precondition: Callable[[Floats], Floats]
    ) -> Mask:
        """Choose the next `trial`, and return which problems took the last one."""
        if np.isfinite(self.loss).all():
            moved, turned = self.trial - self.best, gradient - self._gradient
            curvature = np.vecdot(moved, turned)
            weight = np.divide(1, curvature, out=np.zeros_like(curvature), where=curvature > 1e-10)
            self._pairs = [*self._pairs[1 - _MEMORY :], (moved, turned, weight)]
        # The allowance is for the rounding of totals.
        taken = loss <= self.loss + 1e-6
        self.best = np.where(taken[:, None], self.trial, self.best)
        self.loss = np.where(taken, loss, self.loss)
        self._gradient = np.where(taken[:, None], gradient, self._gradient)
        self._step = np.where(taken, 1, self._step / 2)
        direction = self._direction(precondition)
        self.decrement = np.vecdot(direction, self._gradient)
        self.trial = self.best - self._step[:, None] * direction
        return taken

    def keep(self, problems: Mask) -> None:
        for name in ("best", "trial", "loss", "decrement", "_gradient", "_step"):
            setattr(self, name, getattr(self, name)[problems])
        self._pairs = [(a[problems], b[problems], c[problems]) for a, b, c in self._pairs]

    def _direction(self, precondition: Callable[[Floats], Floats]) -> Floats:
        direction = self._gradient.copy()
        coefficients = []
        for moved, turned, weight in reversed(self._pairs):
            coefficients.append(weight * np.vecdot(moved, direction))
            direction -= coefficients[-1][:, None] * turned
        direction = precondition(direction)
        for moved, turned, weight in self._pairs:
            correction = coefficients.pop() - weight * np.vecdot(turned, direction)
            direction += correction[:, None] * moved
        return direction
