"""The terms that the weighted-logits fusion weighs."""

import numpy as np

from mmsub.outputs import Outputs
from mmsub.probabilities import log_prior
from mmsub.training import Training
from mmsub.types import Floats

# Stands for the weights of every combination that has none of its own.
SHARED = 0


def terms(outputs: Outputs, *, bias: bool) -> Floats:
    """Patients by modalities and then the bias, by classes. An absent modality adds zero.

    With a bias, each modality's prior is taken out, so that the bias carries the prior once.
    """
    logits = outputs.logits - outputs.log_priors * bias
    centred = (logits - logits.mean(axis=2, keepdims=True)) * outputs.present[..., None]
    return np.concatenate([centred, np.full_like(centred[:, :1], bias)], axis=1)


def starting_weights(training: Training, combination: int, *, bias: bool) -> Floats:
    """Between the mean of the logits, right for copies, and their sum, right for independence."""
    prior, count = log_prior(training.inventory.classes), len(training.modalities)
    weight = (combination.bit_count() or count) ** -0.5
    return np.vstack([np.full((count, len(prior)), weight), (prior - prior.mean()) * bias])
