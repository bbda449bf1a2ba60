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
_OF_FEATURES = ("mean_features", "distance_weighted")


class Patches(BagNetwork):
    """Trained on `patches`, each of which inherits the label, or through the pooling.

    `patches_then_pooled` trains on patches, freezes all but the last layer, and trains that on the
    pooled output of the others.
    """

    train_on: Literal["patches", "pooled", "patches_then_pooled"] = "patches"
    pooling: Pooling = "majority_vote"

    _is_second_stage: bool = False

    @model_validator(mode="after")
    def _pooling_suits_training(self) -> Self:
        if self.train_on == "patches_then_pooled" and self.pooling not in _OF_FEATURES:
            raise ValueError(
                f"train_on: patches_then_pooled pools features. Set pooling to {_OF_FEATURES[0]} "
                f"or {_OF_FEATURES[1]}."
            )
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
        staged = self.train_on == "patches_then_pooled"
        return PatchHead(
            width, self.hidden, classes, dropout=self.dropout, pooling=self.pooling, staged=staged
        )

    def stages(self) -> list[Self]:
        if self.train_on != "patches_then_pooled":
            return [self]
        second = self.model_copy()
        second._is_second_stage = True
        return [self, second]

    def losses(self, module: Any, batch: Batch, labels: Tensor) -> Tensor:
        if self.train_on == "pooled":
            return super().losses(module, batch, labels)
        if not self._is_second_stage:
            return module.patch_losses(*batch, labels)
        from mmsub.models._bags.module import last_layer_losses

        return last_layer_losses(module, batch, labels)


PLUGIN = Patches
