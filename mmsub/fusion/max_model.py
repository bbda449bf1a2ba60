"""The max-model predictor: each class gets the highest probability that any modality gives it."""

from typing import TYPE_CHECKING

from mmsub.fusion._ensemble import FixedFusion, log_probabilities
from mmsub.outputs import Outputs
from mmsub.parcel import Parcel
from mmsub.types import Floats

if TYPE_CHECKING:
    from mmsub.study import Study


class MaxModel(FixedFusion):
    def logits(self, fitted: Parcel, outputs: Outputs, study: "Study") -> Floats:
        return log_probabilities(outputs).max(axis=1)


PLUGIN = MaxModel
