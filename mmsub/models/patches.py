"""The paper's heads on patch features, with its five ways to pool."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import model_validator

from mmsub.federation.bundle import ArrayBundle
from mmsub.inputs import Inputs
from mmsub.models._bags import BagNetwork
from mmsub.networks.network import Batch
from mmsub.study import Study

if TYPE_CHECKING:
    from torch import Tensor, nn


Pooling = Literal[
    "majority_vote", "mean_logits", "mean_probabilities", "mean_features", "distance_weighted"
]


class Patches(BagNetwork):
    """Trained on `patches`, each of which inherits the label, or through the pooling."""

    train_on: Literal["patches", "pooled"] = "patches"
    pooling: Pooling = "majority_vote"

    @model_validator(mode="after")
    def _votes_have_no_gradient(self) -> Self:
        if self.train_on == "pooled" and self.pooling == "majority_vote":
            raise ValueError(
                "Votes have no gradient. Choose another pooling, or train_on: patches."
            )
        return self

    def build(
        self, setup: ArrayBundle, inputs: Inputs, study: Study, *, starting: bool
    ) -> nn.Module:
        from mmsub.models._bags.module import PatchHead

        width, classes = len(setup["kept"]), len(study.classes)
        return PatchHead(width, self.hidden, classes, dropout=self.dropout, pooling=self.pooling)

    def losses(self, module: Any, batch: Batch, labels: Tensor) -> Tensor:
        if self.train_on == "patches":
            return module.patch_losses(*batch, labels)
        return super().losses(module, batch, labels)


PLUGIN = Patches
