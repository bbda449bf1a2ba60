"""Networks on each patient's bag of patch features."""

from pydantic import Field

from mmsub._util.arrays import Floats
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Steps
from mmsub.federation.terms import MODEST as MODEST
from mmsub.federation.terms import Spec as Spec
from mmsub.federation.terms import Specs as Specs
from mmsub.federation.terms import Terms, equal_to
from mmsub.federation.terms import flags as flags
from mmsub.federation.terms import indices as indices
from mmsub.federation.terms import modest as modest
from mmsub.inputs import Inputs
from mmsub.learning.scaling import public_scaling, scaling_specs
from mmsub.learning.statistics import fit_scaling
from mmsub.learning.training import Training
from mmsub.networks.model import NetworkModel
from mmsub.networks.network import Batcher, Dropout, SetupSpecs, Widths, dense_weights
from mmsub.study import Study


class BagNetwork(NetworkModel):
    """Its module takes the patches of a batch as one array, and the size of each bag.

    Attributes:
        max_patches: Each training step sees at most this many of a patient's patches, at random.
    """

    hidden: Widths = (128,)
    dropout: Dropout = 0.5
    max_patches: int = Field(default=512, ge=1)

    def set_up(self, modality: str, training: Training) -> Steps[ArrayBundle]:
        """Patches are scaled as the patients' means are, so that no bag outweighs another."""
        if training.noise:
            return public_scaling(None, training.inventory.layouts[modality].width)
        return ArrayBundle((yield from fit_scaling(modality, training))[0])

    def setup_specs(self, setup: ArrayBundle, modality: str, terms: Terms) -> SetupSpecs:
        if terms.private:
            return equal_to(public_scaling(None, terms.width(modality)).arrays), {}
        return scaling_specs(setup, terms.width(modality)), {}

    def batcher(
        self, setup: ArrayBundle, inputs: Inputs, study: Study, *, learning: bool
    ) -> Batcher:
        from mmsub.models._bags.loading import BagLoader

        return BagLoader(setup, inputs.details, self.max_patches if learning else None)

    def hidden_weights(self, modality: str, study: Study, width: int) -> int:
        return dense_weights(width, *self.hidden)

    def patch_scores(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> list[Floats]:
        """For each patient, patches by classes: the logits that each patch stands for."""
        return self.scores_by_patient(fitted, inputs, study, [len(bag) for bag in inputs.details])
