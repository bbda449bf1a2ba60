"""Intermediate fusion: a network on the modalities' representations, side by side."""

from pydantic import Field, PositiveFloat

from mmsub.fusion.meta_learner import MetaLearner
from mmsub.networks.tabular import Dropout, Widths


class Intermediate(MetaLearner):
    needs_representations = True

    hidden: Widths = (128,)
    dropout: Dropout = 0.25
    rounds: int = Field(default=10, ge=1, le=10_000)
    learning_rate: PositiveFloat = 1e-3


PLUGIN = Intermediate
