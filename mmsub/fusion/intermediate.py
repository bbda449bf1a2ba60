"""Intermediate fusion: a network on the modalities' representations, side by side."""

from pydantic import PositiveFloat

from mmsub.fusion.meta_learner import MetaLearner
from mmsub.networks.network import Dropout, Widths


class Intermediate(MetaLearner):
    needs_representations = True

    hidden: Widths = (128,)
    dropout: Dropout = 0.25
    learning_rate: PositiveFloat = 1e-3


PLUGIN = Intermediate
