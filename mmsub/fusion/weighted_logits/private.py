"""The weighted-logits fusion under differential privacy: a few clipped steps on held-out patients.

The noise allows no contrasts, and no weights of their own for combinations. Each combination starts
from what suits its number of modalities, and all move by the same amounts.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from mmsub._util.arrays import Floats, Mask, Shapes, softmax
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, PatientSum, Scope, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms, modest
from mmsub.fusion.weighted_logits.terms import starting_weights, terms
from mmsub.learning.base import check_models, held_out_at
from mmsub.learning.training import Training
from mmsub.privacy.accounting import Release, Releases
from mmsub.study import Study

_STEPS = 8
_CLIP = 2
# About the most curvature that one patient adds.
_CURVATURE = 0.4
_PENALTY = 15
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


def fit_privately(
    held_out: Mapping[str, ArrayBundle], training: Training, *, bias: bool
) -> Steps[ArrayBundle]:
    combinations = range(2 ** len(held_out))
    start = np.stack([starting_weights(training, number, bias=bias) for number in combinations])
    noise, patients = training.noise["fusion.gradients"], training.inventory.held_out_with(0)
    # The noisier the gradients, the nearer the weights stay to their start.
    variance = (noise.multiplier * _CLIP) ** 2 / _STEPS
    penalty = _PENALTY * (1 + variance / (_CURVATURE * patients / 4))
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
        moved = moved - (total["gradient"] + penalty * moved) / (
            _CURVATURE * patients + 4 * penalty
        )
    arrays = {"combinations": combinations, "weights": start + moved, "contrasts": start[:, :0]}
    return ArrayBundle(arrays, {"pairs": []})
