"""The paper's Transformer: a token for each modality's representation, and one to classify."""

from typing import Self

from pydantic import Field, PositiveFloat, model_validator

from mmsub.federation.bundle import ArrayBundle
from mmsub.fusion._network import NetworkFusion
from mmsub.learning.outputs import Outputs
from mmsub.networks.network import Dropout, Module
from mmsub.study import Study


class Transformer(NetworkFusion):
    needs_representations = True

    layers: int = Field(default=6, ge=1, le=24)
    width: int = Field(default=512, ge=1, le=1024)
    heads: int = Field(default=8, ge=1)
    dropout: Dropout = 0.1
    rounds: int = Field(default=4, ge=1, le=10_000)
    local_steps: int | None = Field(default=10, ge=1, le=100_000)
    learning_rate: PositiveFloat = 1e-4

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads. Change one of them.")
        return self

    def build(self, setup: ArrayBundle, inputs: Outputs, study: Study, *, starting: bool) -> Module:
        from mmsub.fusion._network.module import TokenEncoder
        from mmsub.networks.torch.layers import skipping_initialisation

        with skipping_initialisation(not starting):
            return TokenEncoder(
                setup["widths"].tolist(),
                len(study.classes),
                layers=self.layers,
                width=self.width,
                heads=self.heads,
                dropout=self.dropout,
            )


PLUGIN = Transformer
