"""The mean of the modalities' probabilities."""

import numpy as np

from mmsub._util.arrays import Floats
from mmsub.federation.bundle import ArrayBundle
from mmsub.fusion._ensemble import FixedFusion, mixture
from mmsub.learning.outputs import Outputs
from mmsub.study import Study


class SimpleEnsemble(FixedFusion):
    def logits(self, fitted: ArrayBundle, outputs: Outputs, study: Study) -> Floats:
        return mixture(outputs, np.zeros(len(outputs.modalities)))


PLUGIN = SimpleEnsemble
