"""The paper's equation 1: a weight for each modality and class, and a bias for each class."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import PositiveFloat

from mmsub.federation.steps import Steps
from mmsub.fusion import Fusion
from mmsub.fusion._newton import MAX_ROUNDS, fit_exactly
from mmsub.fusion._private import PRIVATE_RELEASES, fit_privately
from mmsub.fusion._terms import terms
from mmsub.outputs import Outputs
from mmsub.parcel import Parcel
from mmsub.privacy.plan import Releases
from mmsub.training import Training
from mmsub.types import Floats

if TYPE_CHECKING:
    from mmsub.study import Study


class WeightedLogits(Fusion):
    """It keeps `weights` for each of `combinations`: modalities and then the bias, by classes.

    The first are shared, and serve any combination that has none of its own.

    Attributes:
        penalty: The pull of the shared weights towards equal ones.
        shrink: The pull of each combination's weights towards the shared ones.
    """

    bias: bool = True
    penalty: PositiveFloat = 2
    shrink: PositiveFloat = 10

    def train(self, held_out: Mapping[str, Parcel], training: Training) -> Steps[Parcel]:
        if training.noise:
            return fit_privately(held_out, training, bias=self.bias)
        return fit_exactly(
            held_out, training, bias=self.bias, penalty=self.penalty, shrink=self.shrink
        )

    def logits(self, fitted: Parcel, outputs: Outputs, study: "Study") -> Floats:
        return self.parts(fitted, outputs).sum(axis=1)

    def parts(self, fitted: Parcel, outputs: Outputs) -> Floats:
        """What each modality, and then the bias, adds to each patient's fused logits."""
        # With no match, argmax gives the first: the shared weights.
        own = (outputs.combinations[:, None] == fitted["combinations"]).argmax(axis=1)
        return fitted["weights"][own] * terms(outputs, bias=self.bias)

    def most_rounds(self) -> int:
        return MAX_ROUNDS

    def releases(self) -> Releases:
        return PRIVATE_RELEASES


PLUGIN = WeightedLogits
