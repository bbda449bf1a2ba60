"""How far a patient's input lies from the training data.

A modality's *reference* holds the study-wide `mean` and `scale` of its compact features. In a model
it also has a `limit`, the distance past which an input is flagged, and what `screening` takes.
"""

from collections.abc import Mapping

import numpy as np

from mmsub._util.arrays import Floats, Mask
from mmsub._util.errors import MmsubError
from mmsub.assessment.screening import with_floors
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Steps, together
from mmsub.learning.base import model_of
from mmsub.learning.scaling import standardise
from mmsub.learning.statistics import fit_statistics
from mmsub.learning.training import Training

EDGES = np.geomspace(0.5, 32, 49)
_USUAL_SHARE = 0.99
_MARGIN = 1.25


def fit_references(
    finals: Mapping[str, ArrayBundle], training: Training
) -> Steps[dict[str, ArrayBundle]]:
    """A linear model has its own. For another it takes rounds that no private budget pays."""

    def reference(name: str) -> Steps[ArrayBundle | None]:
        final = finals[name]
        if model_of(training.study, name).is_linear:
            arrays = final.arrays
        elif training.noise:
            return None
        else:
            try:
                scaling, spectrum = yield from fit_statistics(name, training)
            except MmsubError:
                # A network can learn from fuller inputs where no compact feature varies.
                return None
            patients = training.inventory.patients(name)
            arrays = {**scaling.arrays, "directions": spectrum.strongest(patients)}
        found = ArrayBundle(
            {key: arrays[key] for key in ("kept", "mean", "scale", "directions") if key in arrays},
            {key: final.meta[key] for key in ("embedding", "mean_error") if key in final.meta},
        )
        return (yield from with_floors(found, name, training))

    found = yield from together({name: reference(name) for name in finals})
    return {name: bundle for name, bundle in found.items() if bundle is not None}


def distances(reference: ArrayBundle, cohort: Cohort, modality: str) -> Floats:
    """The root mean square of each patient's z-scores. NaN for those who lack the modality."""
    found = np.full(len(cohort), np.nan)
    if len(cohort.inputs.get(modality, ())):
        scores = standardise(reference, cohort.inputs[modality].features)
        # Version 0.1.0 cut a private embedding to unit length, and did not scale it.
        is_unscaled = reference.meta.get("embedding") and (reference["scale"] == 1).all()
        count = 1 if is_unscaled else np.isfinite(scores).sum(axis=1).clip(1)
        found[cohort.rows[modality]] = np.sqrt(np.nansum(scores**2, axis=1) / count)
    return found


def limit_from(histogram: Floats) -> float:
    """A margin past the bin that holds nearly all held-out patients."""
    usual = np.searchsorted(histogram.cumsum(), _USUAL_SHARE * histogram.sum())
    return float(_MARGIN * EDGES[min(usual, len(EDGES) - 1)])


def with_limit(reference: ArrayBundle, limit: float) -> ArrayBundle:
    return ArrayBundle({**reference.arrays, "limit": limit}, reference.meta)


def unusual(references: Mapping[str, ArrayBundle], cohort: Cohort) -> dict[str, Mask]:
    return {
        name: distances(reference, cohort, name) > reference["limit"]
        for name, reference in references.items()
    }
