"""A plain feed-forward network."""

from mmsub.models._tabular import TabularNetwork
from mmsub.networks.network import Dropout, Widths


class Mlp(TabularNetwork):
    """ReLU layers. The sizes are the paper's for clinical records."""

    self_normalising = False

    hidden: Widths = (128, 64)
    dropout: Dropout = 0.2


PLUGIN = Mlp
