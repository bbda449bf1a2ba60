"""How far a patient's input lies from the training data.

A modality's *reference* holds the study-wide `mean` and `scale` of its compact features. In a model
it also has a `limit`: the distance past which an input is flagged.
"""

from collections.abc import Mapping

import numpy as np

from mmsub.cohort import Cohort
from mmsub.errors import MmsubError
from mmsub.federation.steps import Steps, together
from mmsub.linear.scaling import standardise
from mmsub.linear.statistics import fit_scaling
from mmsub.parcel import Parcel
from mmsub.training import Training
from mmsub.types import Floats, Mask

EDGES = np.geomspace(0.5, 32, 49)
_USUAL_SHARE = 0.99
_MARGIN = 1.25


def fit_references(finals: Mapping[str, Parcel], training: Training) -> Steps[dict[str, Parcel]]:
    """A linear model has its own. For another it takes two rounds, which no private budget pays."""

    def reference(name: str) -> Steps[Parcel | None]:
        final = finals[name]
        if training.study.modalities[name].model.kind == "linear":
            meta = {"embedding": final.meta.get("embedding", False)}
            return Parcel({key: final[key] for key in ("kept", "mean", "scale")}, meta)
        if training.noise:
            return None
        try:
            scaling, _ = yield from fit_scaling(name, training)
        except MmsubError:
            # A network can learn from fuller inputs where no compact feature varies.
            return None
        return Parcel(scaling)

    found = yield from together({name: reference(name) for name in finals})
    return {name: parcel for name, parcel in found.items() if parcel is not None}


def distances(reference: Parcel, cohort: Cohort, modality: str) -> Floats:
    """The root mean square of each patient's z-scores. NaN for those who lack the modality."""
    found = np.full(len(cohort), np.nan)
    if len(cohort.inputs.get(modality, ())):
        scores = standardise(reference, cohort.inputs[modality].features)
        # An embedding was cut to unit length, so its distance is already on a scale of one.
        count = 1 if reference.meta.get("embedding") else np.isfinite(scores).sum(axis=1).clip(1)
        found[cohort.rows[modality]] = np.sqrt(np.nansum(scores**2, axis=1) / count)
    return found


def limit_from(histogram: Floats) -> float:
    """A margin past the bin that holds nearly all held-out patients."""
    usual = np.searchsorted(histogram.cumsum(), _USUAL_SHARE * histogram.sum())
    return float(_MARGIN * EDGES[min(usual, len(EDGES) - 1)])


def with_limit(reference: Parcel, limit: float) -> Parcel:
    return Parcel({**reference.arrays, "limit": limit}, reference.meta)


def unusual(references: Mapping[str, Parcel], cohort: Cohort) -> dict[str, Mask]:
    return {
        name: distances(reference, cohort, name) > reference["limit"]
        for name, reference in references.items()
    }
