"""Stacking: a small network on the modalities' logits."""

from typing import TYPE_CHECKING

from pydantic import Field, PositiveFloat

from mmsub.fusion._network import NetworkFusion
from mmsub.networks.tabular import Dropout, Widths
from mmsub.outputs import Outputs
from mmsub.parcel import Parcel

if TYPE_CHECKING:
    from torch import nn

    from mmsub.study import Study


class MetaLearner(NetworkFusion):
    hidden: Widths = (32,)
    dropout: Dropout = 0.1
    rounds: int = Field(default=20, ge=1, le=10_000)
    learning_rate: PositiveFloat = 5e-3

    def build(
        self, setup: Parcel, inputs: Outputs, study: "Study", *, starting: bool
    ) -> "nn.Module":
        from mmsub.networks.torch.fusions import Concatenation

        return Concatenation(
            setup["widths"].tolist(),
            self.hidden,
            len(study.classes),
            dropout=self.dropout,
            normalise=self.needs_representations,
        )


PLUGIN = MetaLearner
