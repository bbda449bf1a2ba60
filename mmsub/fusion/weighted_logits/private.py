"""The weighted-logits fusion under differential privacy: a few clipped steps on held-out patients.

The noise allows no contrasts, and no weights of their own for combinations. Each combination starts
from what suits its number of modalities, and all move by the same amounts.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from mmsub._util.arrays import Floats, Mask, Shapes, softmax
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, PatientSum, Scope, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms, modest
from mmsub.fusion.weighted_logits.terms import SHARED, starting_weights, terms
from mmsub.learning.base import check_models, held_out_at
from mmsub.learning.training import Training
from mmsub.privacy.accounting import Release, Releases
from mmsub.study import Study

_STEPS = 3
_CLIP = 1.2
# About the curvature that one patient's clipped gradient adds.
_CURVATURE = 0.2
_PENALTY, _BIAS_PENALTY = 16, 4
PRIVATE_RELEASES: Releases = {"gradients": Release("held_out", 1, _STEPS)}


class PrivateFusionGradient(PatientSum):
    """`fusion` holds the weights of every combination, in the order of their numbers."""

    batched = True

    held_out: dict[str, Attached]
    bias: bool
    patients: int
    fusion: Attached

    def scopes(self) -> list[Scope]:
        return [Scope((), self.patients)]

    def check(self, terms: Terms) -> None:
        count = len(self.held_out)
        check_models(self.held_out, terms)
        terms.bundle(self.fusion, {"weights": modest(2**count, count + 1, terms.classes)})

    def shapes(self, study: Study) -> Shapes:
        return {"gradient": self.fusion["weights"].shape[1:]}

    def sensitivity(self) -> float:
        return _CLIP

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        held_out = held_out_at(site, self.held_out)
        values = terms(held_out.outputs, bias=self.bias)
        weights = self.fusion["weights"][held_out.outputs.combinations]
        residuals = softmax((weights * values).sum(axis=1))
        residuals[np.arange(len(values)), held_out.labels] -= 1
        gradients = (values * residuals[:, None]).reshape(len(values), self.size(site.study))
        yield gradients[chosen[held_out.rows]]


def start_weight(modalities: ArrayLike) -> Floats:
    """The noise in the models is independent, so their logits come close to simply adding."""
    return np.maximum(modalities, 1.0, dtype=np.float64) ** -0.25


def fit_privately(
    held_out: Mapping[str, ArrayBundle], training: Training, *, bias: bool
) -> Steps[ArrayBundle]:
    combinations = np.arange(2 ** len(held_out))
    start = np.tile(starting_weights(training, SHARED, bias=bias), (len(combinations), 1, 1))
    start[:, :-1] = start_weight(np.bitwise_count(combinations))[:, None, None]
    if training.start_bias is not None:
        start[:, -1] = training.start_bias
    noise, patients = training.noise["fusion.gradients"], training.inventory.held_out_with(0)
    # The noisier the gradients, the nearer the weights stay to their start.
    variance = (training.deviation(noise) * _CLIP) ** 2 / _STEPS
    penalty = np.append(np.full(len(held_out), _PENALTY), _BIAS_PENALTY)[:, None]
    penalty = penalty * (1 + variance / (_CURVATURE * patients / 2))
    moved = np.zeros(start.shape[1:])
    for _ in range(_STEPS):
        total = yield from ask(
            PrivateFusionGradient(
                held_out=dict(held_out),
                bias=bias,
                patients=patients,
                fusion=ArrayBundle({"weights": start + moved}),
                noise=noise,
            )
        )
        moved = moved - (total["gradient"] + penalty * moved) / (_CURVATURE * patients + penalty)
    arrays = {"combinations": combinations, "weights": start + moved, "contrasts": start[:, :0]}
    return ArrayBundle(arrays, {"pairs": []})
