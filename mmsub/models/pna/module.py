"""The paper's graph network. A batch is all its nodes and edges, and each patient's node count."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch_geometric.nn import PNAConv

from mmsub._util.arrays import Integers
from mmsub.models._bags.module import bag_means

# Those of Corso et al., 2020.
_AGGREGATORS = ["mean", "min", "max", "std"]
_SCALERS = ["identity", "amplification", "attenuation"]


class GraphClassifier(nn.Module):
    """An input layer, a linear layer and PNA layers. Each but the first adds to a node's logits."""

    def __init__(
        self,
        width: int,
        hidden: Sequence[int],
        classes: int,
        *,
        degrees: Integers,
        dropout: float,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        norm = _NodeBatchNorm if batch_norm else nn.LayerNorm
        self.input = nn.Sequential(nn.Linear(width, hidden[0]), norm(hidden[0]), nn.ReLU())
        self.linear = nn.Linear(hidden[0], hidden[0])
        self.convolutions = nn.ModuleList(
            PNAConv(before, after, _AGGREGATORS, _SCALERS, torch.tensor(degrees))
            for before, after in itertools.pairwise(hidden)
        )
        self.dropout = nn.Dropout(dropout)
        self.classifiers = nn.ModuleList(nn.Linear(size, classes) for size in hidden)

    def forward(self, features: Tensor, edges: Tensor, sizes: Tensor) -> Tensor:
        return bag_means(self.patch_scores(features, edges, sizes), sizes)

    def represent(self, features: Tensor, edges: Tensor, sizes: Tensor) -> Tensor:
        *_, last = self._layers(features, edges)
        return bag_means(last, sizes)

    def patch_scores(self, features: Tensor, edges: Tensor, sizes: Tensor) -> Tensor:
        pairs = zip(self.classifiers, self._layers(features, edges), strict=True)
        return torch.stack([classify(self.dropout(nodes)) for classify, nodes in pairs]).sum(dim=0)

    def _layers(self, features: Tensor, edges: Tensor) -> Iterator[Tensor]:
        nodes = self.linear(self.input(features)).relu()
        yield nodes
        for convolution in self.convolutions:
            # The spread of neighbours is a difference of squares, which half precision loses.
            with torch.autocast(nodes.device.type, enabled=False):
                nodes = convolution(nodes.float(), edges).relu()
            yield nodes


class _NodeBatchNorm(nn.BatchNorm1d):
    """A batch of one node has no spread, so it is scaled by the running statistics."""

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1:
            return super().forward(input)
        return nn.functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )
