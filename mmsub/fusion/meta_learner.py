"""Stacking: a small network on the modalities' logits."""

from pydantic import Field, PositiveFloat

from mmsub.federation.bundle import ArrayBundle
from mmsub.fusion._network import NetworkFusion
from mmsub.learning.outputs import Outputs
from mmsub.networks.network import Dropout, Module, Widths
from mmsub.study import Study


class MetaLearner(NetworkFusion):
    hidden: Widths = (32,)
    dropout: Dropout = 0.1
    rounds: int = Field(default=20, ge=1, le=10_000)
    learning_rate: PositiveFloat = 5e-3

    def build(self, setup: ArrayBundle, inputs: Outputs, study: Study, *, starting: bool) -> Module:
        from mmsub.fusion._network.module import Concatenation

        return Concatenation(
            setup["widths"].tolist(),
            self.hidden,
            len(study.classes),
            dropout=self.dropout,
            normalise=self.needs_representations,
        )


PLUGIN = MetaLearner
