"""Attention pooling of patch features."""

from typing import TYPE_CHECKING

from mmsub.inputs import Inputs
from mmsub.networks.bags import BagNetwork
from mmsub.networks.tabular import Width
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


PLUGIN = Attention
