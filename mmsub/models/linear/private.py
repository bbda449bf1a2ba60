"""The linear model under differential privacy: one noisy mean, then clipped gradient steps.

Each patient's features are scaled by public ranges, centred and cut to unit length. So no
variance or Gram matrix has to be released, and one step size suits any data.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats, Mask, Shapes, log_prior, softmax
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, PatientSum, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Spec, Specs, Terms, equal_to, modest
from mmsub.learning.base import Trained
from mmsub.learning.scaling import prepare, unit_scaling
from mmsub.learning.statistics import ModalityQuestion, private_mean
from mmsub.learning.training import Training
from mmsub.models.linear.solver import contrasts
from mmsub.privacy.accounting import Release, Releases
from mmsub.study import Study

_MEAN_SHARE = 0.1
# The intercept's feature is small, so that it takes little of each gradient's length.
_INTERCEPT = 0.2
_PENALTY = 0.05
_MOMENTUM = 0.7
# The curvature on rows of unit length is about a half at most, so this step is always stable.
_LARGEST_STEP = 6
# How far to go for each unit of signal to noise. Stopping there is the main regulariser.
_TRAVEL = 0.3
_AVERAGED_SHARE = 0.25
_PATIENTS_PER_BLOCK = 1024


class PrivateGradient(ModalityQuestion, PatientSum):
    """`model` holds the `weights`, and the noisy `mean` on which the features are centred."""

    batched = True

    model: Attached

    def check(self, terms: Terms) -> None:
        specs, _ = private_specs(self.modality, terms)
        terms.bundle(self.model, {name: specs[name] for name in ("mean", "weights")})

    def shapes(self, study: Study) -> Shapes:
        return {"gradient": (len(self.model["weights"]), len(study.classes) - 1)}

    def sensitivity(self) -> float:
        return 1

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        inputs, weights = site.inputs(self.modality), self.model["weights"]
        key = ("private design", self.modality, self.model["mean"].tobytes())
        scores = site.cached(key, lambda: prepare(self._scaling(site.study), inputs.features))
        picked = np.flatnonzero(chosen[site.cohort.rows[self.modality]])
        for start in range(0, len(picked), _PATIENTS_PER_BLOCK):
            block = picked[start : start + _PATIENTS_PER_BLOCK]
            residuals = softmax(scores[block] @ weights[:-1] + weights[-1])
            residuals[np.arange(len(block)), site.labels_of(self.modality)[block]] -= 1
            design = np.column_stack([scores[block], np.full(len(block), _INTERCEPT)])
            free = residuals @ contrasts(weights.shape[1])
            yield (design[:, :, None] * free[:, None]).reshape(len(block), -1)

    def _scaling(self, study: Study) -> ArrayBundle:
        mean = self.model["mean"]
        public = unit_scaling(study.modalities[self.modality].feature_ranges(), len(mean))
        return ArrayBundle({**public.arrays, "mean": mean}, public.meta)


def private_specs(modality: str, terms: Terms) -> tuple[Specs, dict[str, Any]]:
    """The arrays and the `meta` of a private model."""

    def work_out() -> tuple[Specs, dict[str, Any]]:
        width = terms.width(modality)
        public = unit_scaling(terms.study.modalities[modality].feature_ranges(), width)
        reach = 2 * public["scale"]
        return equal_to(public.arrays) | {
            "mean": Spec((width,), public["mean"] - reach, public["mean"] + reach),
            "weights": modest(width + 1, terms.classes),
            "log_prior": modest(terms.classes),
        }, public.meta

    return terms.site.cached(("private linear", modality), work_out)


def private_releases(steps: int) -> Releases:
    return {
        "mean": Release("training", _MEAN_SHARE),
        "gradients": Release("training", 1 - _MEAN_SHARE, steps),
    }


def train_privately(modality: str, training: Training, *, steps: int) -> Steps[Trained]:
    patients = training.expected_training_patients(modality)
    width = training.inventory.layouts[modality].width
    public = unit_scaling(training.study.modalities[modality].feature_ranges(), width)
    mean = yield from private_mean(modality, training, width)
    scaling = ArrayBundle({**public.arrays, "mean": mean}, public.meta)

    prior = log_prior(training.inventory.modality_classes[modality])
    basis = contrasts(len(prior))

    def as_weights(free: Floats) -> Floats:
        weights = free @ basis.T
        return np.vstack([weights[:-1], prior + _INTERCEPT * weights[-1]])

    noise = training.noise[f"modalities.{modality}.gradients"]
    step = min(_LARGEST_STEP, _TRAVEL * patients / (noise.multiplier * math.sqrt(steps)))
    free = velocity = np.zeros((len(mean) + 1, basis.shape[1]))
    visited = []
    for _ in range(steps):
        model = ArrayBundle({"mean": mean, "weights": as_weights(free)})
        total = yield from ask(
            PrivateGradient(modality=modality, patients=patients, model=model, noise=noise)
        )
        velocity = _MOMENTUM * velocity + (total["gradient"] + _PENALTY * free) / patients
        free = free - step * velocity
        visited.append(free)
    weights = as_weights(np.mean(visited[-math.ceil(_AVERAGED_SHARE * steps) :], axis=0))
    final = ArrayBundle({**scaling.arrays, "weights": weights, "log_prior": prior}, scaling.meta)
    summary = {"curve": [], "penalty": _PENALTY, "features": len(mean), "features_dropped": 0}
    return Trained(final, final, {**summary, "fills_missing_with": "mean"})
