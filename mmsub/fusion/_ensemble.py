"""What the ensembles share: they join the modalities' probabilities."""

from collections.abc import Mapping

import numpy as np

from mmsub._util.arrays import Floats, log_softmax
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Steps
from mmsub.federation.terms import Terms
from mmsub.learning.base import Fusion, is_built_in
from mmsub.learning.outputs import Outputs
from mmsub.learning.training import Training
from mmsub.privacy.accounting import Releases


def log_probabilities(outputs: Outputs) -> Floats:
    """Patients by modalities by classes. An absent modality gives every class no probability."""
    return np.where(outputs.present[..., None], log_softmax(outputs.logits), -np.inf)


def mixture(outputs: Outputs, log_weights: Floats) -> Floats:
    """The log of the weighted mean of the probabilities of the modalities that are present."""
    weighted = log_probabilities(outputs) + log_weights[:, None]
    return log_softmax(np.logaddexp.reduce(weighted, axis=1))


class FixedFusion(Fusion):
    """A rule with nothing to fit. It asks nothing, so it suits differential privacy too."""

    def train(self, held_out: Mapping[str, ArrayBundle], training: Training) -> Steps[ArrayBundle]:
        yield from ()
        return ArrayBundle({})

    def check_fitted(self, fitted: ArrayBundle, modalities: int, terms: Terms) -> None:
        if is_built_in(self):
            terms.bundle(fitted, {})

    def most_rounds(self) -> int:
        return 0

    def releases(self) -> Releases:
        return {}
