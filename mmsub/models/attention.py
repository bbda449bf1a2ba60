"""Attention pooling of patch features."""

from mmsub.federation.bundle import ArrayBundle
from mmsub.inputs import Inputs
from mmsub.models._bags import BagNetwork
from mmsub.networks.network import Module, Width, dense_weights
from mmsub.study import Study


class Attention(BagNetwork):
    """`hidden` layers encode each patch, and gates of the width `attention` weigh it."""

    attention: Width = 32

    def build(self, setup: ArrayBundle, inputs: Inputs, study: Study, *, starting: bool) -> Module:
        from mmsub.models._bags.module import AttentionHead

        width, classes = len(setup["kept"]), len(study.classes)
        return AttentionHead(
            width, self.hidden, classes, dropout=self.dropout, attention=self.attention
        )

    def hidden_weights(self, modality: str, study: Study, width: int) -> int:
        return dense_weights(width, *self.hidden, 2 * self.attention)


PLUGIN = Attention
