"""The linear model under differential privacy: one noisy mean, then clipped gradient steps.

Each patient's features are scaled by public ranges, centred and cut to unit length. So no
variance or Gram matrix has to be released, and one step size suits any data.
"""

import math
from collections.abc import Iterator

import numpy as np

from mmsub._util.arrays import Floats, Mask, Shapes, log_prior, softmax
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Steps, ask
from mmsub.federation.site import Site
from mmsub.learning.base import Trained
from mmsub.learning.scaling import prepare, range_scaling
from mmsub.learning.statistics import PrivateMean, _PrivateLinearSum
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


class PrivateGradient(_PrivateLinearSum):
    model: Attached

    def shapes(self, study: Study) -> Shapes:
        return {"gradient": (len(self.model["weights"]), len(study.classes) - 1)}

    def sensitivity(self) -> float:
        return 1

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        inputs, weights = site.inputs(self.modality), self.model["weights"]
        key = ("private design", self.modality, self.scaling.digest)
        scores = site.cached(key, lambda: prepare(self.scaling, inputs.features))
        picked = np.flatnonzero(chosen[site.cohort.rows[self.modality]])
        for start in range(0, len(picked), _PATIENTS_PER_BLOCK):
            block = picked[start : start + _PATIENTS_PER_BLOCK]
            residuals = softmax(scores[block] @ weights[:-1] + weights[-1])
            residuals[np.arange(len(block)), site.labels_of(self.modality)[block]] -= 1
            design = np.column_stack([scores[block], np.full(len(block), _INTERCEPT)])
            free = residuals @ contrasts(weights.shape[1])
            yield (design[:, :, None] * free[:, None]).reshape(len(block), -1)


def private_releases(steps: int) -> Releases:
    return {
        "mean": Release("training", _MEAN_SHARE),
        "gradients": Release("training", 1 - _MEAN_SHARE, steps),
    }


def train_privately(modality: str, training: Training, *, steps: int) -> Steps[Trained]:
    study = training.study
    patients = round(training.inventory.patients(modality) * (1 - 1 / study.inner_folds))
    public = _public_scaling(modality, training)
    noise = training.noise[f"modalities.{modality}.mean"]
    total = yield from ask(
        PrivateMean(modality=modality, patients=patients, scaling=public, noise=noise)
    )
    mean = public["mean"] + public["scale"] * (total["sums"] / patients).clip(-1, 1)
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
        model = ArrayBundle({"weights": as_weights(free)})
        total = yield from ask(
            PrivateGradient(
                modality=modality, patients=patients, scaling=scaling, model=model, noise=noise
            )
        )
        velocity = _MOMENTUM * velocity + (total["gradient"] + _PENALTY * free) / patients
        free = free - step * velocity
        visited.append(free)
    weights = as_weights(np.mean(visited[-math.ceil(_AVERAGED_SHARE * steps) :], axis=0))
    final = ArrayBundle({**scaling.arrays, "weights": weights, "log_prior": prior}, scaling.meta)
    summary = {"curve": [], "penalty": _PENALTY, "features": len(mean), "features_dropped": 0}
    return Trained(final, final, {**summary, "fills_missing_with": "mean"})


def _public_scaling(modality: str, training: Training) -> ArrayBundle:
    width = training.inventory.layouts[modality].width
    ranges = training.study.modalities[modality].feature_ranges()
    arrays = range_scaling((-1.0, 1.0) if ranges is None else ranges, width)
    return ArrayBundle(arrays, {"unit_length": True, "embedding": ranges is None})
