"""Attention pooling of patch features."""

from typing import TYPE_CHECKING

from mmsub.inputs import Inputs
from mmsub.networks.bags import BagNetwork
from mmsub.networks.tabular import Width, dense_weights
from mmsub.parcel import Parcel

if TYPE_CHECKING:
    from torch import nn

    from mmsub.study import Study


class Attention(BagNetwork):
    """`hidden` layers encode each patch, and gates of the width `attention` weigh it."""

    attention: Width = 32

    def build(
        self, setup: Parcel, inputs: Inputs, study: "Study", *, starting: bool
    ) -> "nn.Module":
        from mmsub.networks.torch.pooling import AttentionHead

        width, classes = len(setup["kept"]), len(study.classes)
        return AttentionHead(
            width, self.hidden, classes, dropout=self.dropout, attention=self.attention
        )

    def hidden_weights(self, modality: str, study: "Study", width: int) -> int:
        return dense_weights(width, *self.hidden, 2 * self.attention)


PLUGIN = Attention
