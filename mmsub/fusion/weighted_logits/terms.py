"""The terms that the weighted-logits fusion weighs.

They come in rows with one term for each class: a row for each modality, then the bias, then for
each contrasted pair of classes another row for each modality.
"""

import numpy as np

from mmsub._util.arrays import Floats, Integers, log_prior
from mmsub.learning.outputs import Outputs
from mmsub.learning.training import Training

type Pairs = tuple[tuple[int, int], ...]

# Stands for the weights of every combination that has none of its own.
SHARED = 0


def terms(outputs: Outputs, *, bias: bool, pairs: Pairs = ()) -> Floats:
    """Patients by rows by classes. An absent modality adds zero.

    With a bias, each modality's prior is taken out, so that the bias carries the prior once.
    """
    logits = outputs.logits - outputs.log_priors * bias
    centred = (logits - logits.mean(axis=2, keepdims=True)) * outputs.present[..., None]
    rows = [centred, np.full_like(centred[:, :1], bias)]
    for first, second in pairs:
        rows.append(np.zeros_like(centred))
        rows[-1][..., first] = (centred[..., first] - centred[..., second]) / 2
        rows[-1][..., second] = -rows[-1][..., first]
    return np.concatenate(rows, axis=1)


def row_owners(modalities: int, pairs: Pairs) -> Integers:
    """The modality of each row. The bias counts as one past the last."""
    return np.array([*range(modalities + 1), *list(range(modalities)) * len(pairs)])


def starting_weights(
    training: Training, combination: int, *, bias: bool, pairs: Pairs = ()
) -> Floats:
    """Between the mean of the logits, right for copies, and their sum, right for independence."""
    prior, count = log_prior(training.inventory.classes), len(training.modalities)
    weights = np.zeros((len(row_owners(count, pairs)), len(prior)))
    weights[:count] = (combination.bit_count() or count) ** -0.5
    weights[count] = (prior - prior.mean()) * bias
    return weights
