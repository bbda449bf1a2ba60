"""The mean of the modalities' probabilities."""

from typing import TYPE_CHECKING

import numpy as np

from mmsub.fusion._ensemble import FixedFusion, mixture
from mmsub.outputs import Outputs
from mmsub.parcel import Parcel
from mmsub.types import Floats

if TYPE_CHECKING:
    from mmsub.study import Study


class SimpleEnsemble(FixedFusion):
    def logits(self, fitted: Parcel, outputs: Outputs, study: "Study") -> Floats:
        return mixture(outputs, np.zeros(len(outputs.modalities)))


PLUGIN = SimpleEnsemble
