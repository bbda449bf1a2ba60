"""A plain feed-forward network."""

from mmsub.networks.tabular import Dropout, TabularNetwork, Widths


class Mlp(TabularNetwork):
    """ReLU layers. The sizes are the paper's for clinical records."""

    self_normalising = False

    hidden: Widths = (128, 64)
    dropout: Dropout = 0.2


PLUGIN = Mlp
