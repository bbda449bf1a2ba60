"""The question that the solver asks in each round."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from mmsub.federation.question import Attached
from mmsub.federation.refusal import Code, Refusal
from mmsub.linear.scaling import prepare
from mmsub.linear.statistics import ModalityQuestion
from mmsub.probabilities import log_softmax
from mmsub.types import Arrays, Floats, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study


@cache
def contrasts(classes: int) -> Floats:
    """Classes by one fewer: an orthonormal basis of logits that sum to zero.

    The penalised optimum lies in this space, and messages are smaller in it.
    """
    return np.linalg.qr(np.eye(classes)[:, :-1] - 1 / classes).Q


class LinearGradients(ModalityQuestion):
    """The summed log-loss and its gradient, for many models at once.

    `models` holds `weights` (models by contrasts by features, with the intercept last) and
    `held_out` (models by inner folds).
    """

    scaling: Attached
    models: Attached

    def shapes(self, study: "Study") -> Shapes:
        count, free, _ = shape = self.models["weights"].shape
        return {
            "gradient": shape,
            "curvature": (count, free, free),
            "loss": (count,),
            "held_out_loss": (count,),
        }

    def answer(self, site: "Site") -> Arrays:
        weights, held_out_folds = self.models["weights"], self.models["held_out"]
        if held_out_folds.shape[1] != site.study.inner_folds:
            raise Refusal(Code.BEYOND_STUDY)
        key = ("design", self.modality, self.scaling.digest)
        design, targets = site.cached(key, lambda: self._design(site))
        count, free, width = weights.shape
        basis = contrasts(free + 1)
        held_out = held_out_folds[:, site.folds_of(self.modality)]
        used = ~held_out[:, None]

        # Patients are the last axis, so that sums over classes run on whole rows.
        logits = basis @ (weights.reshape(-1, width) @ design.T).reshape(count, free, -1)
        log_probabilities = log_softmax(logits, axis=1)
        losses = -(log_probabilities * targets).sum(axis=1)
        probabilities = np.exp(log_probabilities) * used
        expected = basis.T @ probabilities
        residuals = expected - (basis.T @ targets) * used
        spread = (basis.T * probabilities.sum(axis=2)[:, None]) @ basis
        return {
            "gradient": (residuals.reshape(count * free, -1) @ design).reshape(weights.shape),
            "curvature": spread - expected @ expected.mT,
            "loss": np.vecdot(losses, ~held_out),
            "held_out_loss": np.vecdot(losses, held_out),
        }

    def _design(self, site: "Site") -> tuple[Floats, Floats]:
        scores = prepare(self.scaling, site.inputs(self.modality).features)
        targets = np.eye(len(site.study.classes))[:, site.labels_of(self.modality)]
        return np.column_stack([scores, np.ones(len(scores))]), targets
