"""The max-model predictor: each class gets the highest probability that any modality gives it."""

from mmsub._util.arrays import Floats
from mmsub.federation.bundle import ArrayBundle
from mmsub.fusion._ensemble import FixedFusion, log_probabilities
from mmsub.learning.outputs import Outputs
from mmsub.study import Study


class MaxModel(FixedFusion):
    def logits(self, fitted: ArrayBundle, outputs: Outputs, study: Study) -> Floats:
        return log_probabilities(outputs).max(axis=1)


PLUGIN = MaxModel
