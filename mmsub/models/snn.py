"""A self-normalising network (Klambauer et al., 2017)."""

from pydantic import PositiveFloat

from mmsub.models._tabular import TabularNetwork
from mmsub.networks.network import Dropout, Widths


class Snn(TabularNetwork):
    """SELU layers with alpha dropout. The sizes are the paper's for copy number."""

    self_normalising = True

    hidden: Widths = (8192, 2048)
    dropout: Dropout = 0.1
    # Neighbouring genes move together, so Adam's usual step would drive logits into the hundreds.
    learning_rate: PositiveFloat = 1e-4


PLUGIN = Snn
