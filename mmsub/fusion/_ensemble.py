"""What the ensembles share: they join the modalities' probabilities."""

from collections.abc import Mapping

import numpy as np

from mmsub.federation.steps import Steps
from mmsub.fusion import Fusion
from mmsub.outputs import Outputs
from mmsub.parcel import Parcel
from mmsub.privacy.plan import Releases
from mmsub.probabilities import log_softmax
from mmsub.training import Training
from mmsub.types import Floats


def log_probabilities(outputs: Outputs) -> Floats:
    """Patients by modalities by classes. An absent modality gives every class no probability."""
    return np.where(outputs.present[..., None], log_softmax(outputs.logits), -np.inf)


def mixture(outputs: Outputs, log_weights: Floats) -> Floats:
    """The log of the weighted mean of the probabilities of the modalities that are present."""
    weighted = log_probabilities(outputs) + log_weights[:, None]
    return log_softmax(np.logaddexp.reduce(weighted, axis=1))


class FixedFusion(Fusion):
    """A rule with nothing to fit. It asks nothing, so it suits differential privacy too."""

    def train(self, held_out: Mapping[str, Parcel], training: Training) -> Steps[Parcel]:
        yield from ()
        return Parcel({})

    def most_rounds(self) -> int:
        return 0

    def releases(self) -> Releases:
        return {}
