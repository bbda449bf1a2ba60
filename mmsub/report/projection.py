"""The paper's picture of the fusion: principal components of the logits, before and after."""

from typing import Any

import numpy as np

from mmsub.outputs import Outputs
from mmsub.types import Floats, Integers

_MOST_DOTS = 1000


def logit_maps(outputs: Outputs, fused: Floats, labels: Integers) -> dict[str, list[Any]]:
    """For each modality and the fusion, dots of x and y from 0 to 1, and the class.

    Each dot is a patient, so only a simulation draws these. `fused` holds probabilities.
    """
    maps = {
        f"{name}, before fusion": _dots(outputs.logits[has, column], labels[has])
        for column, (name, has) in enumerate(
            zip(outputs.modalities, outputs.present.T, strict=True)
        )
        if has.any()
    }
    known = ~np.isnan(fused).any(axis=1)
    return maps | {"After fusion": _dots(np.log(fused[known].clip(1e-15)), labels[known])}


def _dots(logits: Floats, labels: Integers) -> list[Any]:
    logits = logits - logits.mean(axis=1, keepdims=True)
    logits = logits - logits.mean(axis=0)
    axes = np.linalg.eigh(logits.T @ logits).eigenvectors[:, :-3:-1]
    # An axis's sign is arbitrary. Fixing it turns all of the maps the same way.
    places = logits @ (axes * np.where(axes[0] < 0, -1, 1))
    middle = (places.max(axis=0) + places.min(axis=0)) / 2
    places = 0.5 + 0.94 * (places - middle) / max(np.ptp(places, axis=0).max(), 1e-9)
    shown = np.random.default_rng(0).permutation(len(labels))[:_MOST_DOTS]
    return list(zip(*places[shown].T.tolist(), labels[shown].tolist(), strict=True))
