"""The linear model under differential privacy: noisy z-scores, then a few clipped gradient steps.

There is no penalty to choose. The steps go only as far as the noise allows, which regularises.
"""

import math
from collections.abc import Iterator

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask, Shapes, log_prior, row_by_row, softmax
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, PatientSum, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import MODEST, Spec, Specs, Terms, modest
from mmsub.learning.base import Trained
from mmsub.learning.private_scaling import SCALING_RELEASES, fit_scaling_privately
from mmsub.learning.scaling import prepare, scaling_of, scaling_specs
from mmsub.learning.statistics import ModalityQuestion
from mmsub.learning.training import Training
from mmsub.models.linear.solver import contrasts
from mmsub.privacy.accounting import Release, Releases
from mmsub.study import Study

# More steps share the same budget, and gain nothing.
MOST_STEPS = 8
_SCALING_SHARE = 0.1
_CLIP = 0.7
# The intercept's feature is small, so that it takes little of each gradient's length.
_INTERCEPT = 0.1
_MOMENTUM = 0.6
# How far to go for each unit of signal to noise, and the longest step that stays stable.
_TRAVEL, _LARGEST_STEP = 0.55, 43
# A public start is worth as much as this signal to noise, and the rest of the way is shorter.
_START_WORTH, _START_TRAVEL = 60, 0.43
# The share of a gradient's length that goes to the features by their weights so far.
_EMPHASIS, _EVEN_STEPS = 0.6, 2
# The other patients undo the rest of one patient's pull, in the directions that they share.
_LASTING_PULL = 0.7
_CELLS_PER_BLOCK = 1 << 20


class PrivateGradient(ModalityQuestion, PatientSum):
    """`model` holds the `weights`, and the `emphasis`: a factor on each row of the gradient."""

    batched = True

    scaling: Attached
    model: Attached

    def check(self, terms: Terms) -> None:
        terms.bundle(self.scaling, scaling_specs(self.scaling, terms.width(self.modality)))
        rows = len(self.scaling["kept"]) + 1
        terms.bundle(self.model, {"weights": modest(rows, terms.classes), "emphasis": modest(rows)})

    def shapes(self, study: Study) -> Shapes:
        return {"gradient": (len(self.model["weights"]), len(study.classes) - 1)}

    def sensitivity(self) -> float:
        return _CLIP

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        features, weights = site.inputs(self.modality).features, self.model["weights"]
        key = ("private design", self.modality, self.scaling.digest)
        design = site.cached(key, lambda: _design(self.scaling, features))
        picked = np.flatnonzero(chosen[site.cohort.rows[self.modality]])
        size = max(_CELLS_PER_BLOCK // weights.size, 1)
        for start in range(0, len(picked), size):
            block = picked[start : start + size]
            residuals = _residuals(design[block], weights, site.labels_of(self.modality)[block])
            free = row_by_row(residuals, contrasts(weights.shape[1]))
            emphasised = design[block] * self.model["emphasis"]
            yield (emphasised[:, :, None] * free[:, None]).reshape(len(block), -1)


def _design(scaling: ArrayBundle, features: Floats) -> Floats:
    return np.column_stack([prepare(scaling, features), np.ones(len(features))])


def _residuals(design: Floats, weights: Floats, labels: Integers) -> Floats:
    return softmax(row_by_row(design, weights)) - np.eye(weights.shape[1])[labels]


def own_pull(held_out: ArrayBundle, features: Floats, labels: Integers) -> Floats:
    """How far each patient's own gradients moved that patient's logits, to first order.

    `pull` is what all the steps together did to each weight, for each unit of a patient's gradient.
    """
    design, pull = _design(held_out, features), held_out["pull"]
    residuals = _residuals(design, held_out["weights"], labels)
    leverage = np.vecdot(design**2, pull)
    lengths = np.sqrt(leverage / pull.sum()) * np.linalg.norm(residuals, axis=1)
    return -(_LASTING_PULL * leverage * _CLIP / np.maximum(lengths, _CLIP))[:, None] * residuals


def private_specs(held_out: ArrayBundle, modality: str, terms: Terms) -> Specs:
    """The arrays of a private `Trained.held_out`."""
    rows = len(held_out["kept"]) + 1
    specs = {"weights": modest(rows, terms.classes), "log_prior": modest(terms.classes)}
    if "pull" in held_out:
        specs["pull"] = Spec((rows,), 0, MODEST)
    return scaling_specs(held_out, terms.width(modality)) | specs


def private_releases(steps: int) -> Releases:
    return {
        "scaling": Release("training", _SCALING_SHARE, SCALING_RELEASES),
        "gradients": Release("training", 1 - _SCALING_SHARE, steps),
    }


def train_privately(modality: str, training: Training, *, steps: int) -> Steps[Trained]:
    """With a public start, its scaling serves, and the steps begin at its weights."""
    patients = training.expected_training_patients(modality)
    noise = training.noise[f"modalities.{modality}.gradients"]
    signal = patients * math.sqrt(steps) / training.deviation(noise, (modality,))
    travel = _TRAVEL * signal
    if start := training.starts.get(modality):
        scaling, prior, weights = scaling_of(start), start["log_prior"], start["weights"]
        travel *= _START_TRAVEL * signal / (signal + _START_WORTH)
    else:
        scaling = yield from fit_scaling_privately(modality, training)
        prior = log_prior(training.inventory.modality_classes[modality])
        weights = np.vstack([np.zeros((len(scaling["kept"]), len(prior))), prior])
    step = 1 / (1 / _LARGEST_STEP + steps / travel) / patients

    width, basis = len(scaling["kept"]), contrasts(len(prior))
    # Rows are about one long: z-scores are divided by the root of their number.
    even = np.full(width, 1.0 if scaling.meta.get("unit_length") else 1 / width)
    velocity, push, pull = np.zeros_like(weights), np.zeros(width + 1), np.zeros(width + 1)
    for number in range(steps):
        shares = even if start or number < _EVEN_STEPS else even * _importance(weights[:-1])
        emphasis = np.append(np.sqrt(shares), _INTERCEPT)
        model = ArrayBundle({"weights": weights - _MOMENTUM * velocity, "emphasis": emphasis})
        total = yield from ask(
            PrivateGradient(
                modality=modality, patients=patients, scaling=scaling, model=model, noise=noise
            )
        )
        velocity = _MOMENTUM * velocity + step * emphasis[:, None] * total["gradient"] @ basis.T
        push = _MOMENTUM * push + step * emphasis**2
        weights, pull = weights - velocity, pull + push

    arrays = {**scaling.arrays, "weights": weights, "log_prior": prior}
    final = held_out = ArrayBundle(arrays, scaling.meta)
    if noise.group == "all":
        held_out = ArrayBundle({**arrays, "pull": pull}, scaling.meta)
    summary = {
        "curve": [],
        "features": width,
        "features_dropped": training.inventory.layouts[modality].width - width,
        "fills_missing_with": "conditional mean" if "precision" in scaling else "mean",
    }
    return Trained(final, held_out, summary)


def _importance(weights: Floats) -> Floats:
    """One on average. A feature that takes more of the length gets less of the noise."""
    squares = (weights**2).sum(axis=1)
    return 1 - _EMPHASIS + _EMPHASIS * squares / max(squares.mean(), 1e-300)
