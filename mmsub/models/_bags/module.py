"""From patches to patients. A batch is all its patches in one array, and `sizes` of the bags."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmsub.networks.torch.layers import Classifier

_SMALLEST = 1e-12


def owners_of(sizes: Tensor) -> Tensor:
    """Each patch's patient."""
    return torch.repeat_interleave(sizes)


def bag_means(values: Tensor, sizes: Tensor) -> Tensor:
    return _bag_sums(values, sizes) / sizes.view(-1, *[1] * (values.ndim - 1))


def _bag_sums(values: Tensor, sizes: Tensor) -> Tensor:
    # In float32, because a sum of many half-precision values stalls.
    totals = torch.zeros(len(sizes), *values.shape[1:], device=values.device)
    return totals.index_add(0, owners_of(sizes), values.float())


def _bag_softmax(scores: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([part.float().softmax(0) for part in scores.split(sizes.tolist())])


class PatchHead(nn.Module):
    """A classifier of patch features, and one of the paper's five ways to pool.

    Features are pooled before the hidden layers, or after them if it is `staged`.
    """

    def __init__(
        self,
        width: int,
        hidden: Sequence[int],
        classes: int,
        *,
        dropout: float,
        pooling: str,
        staged: bool = False,
    ) -> None:
        super().__init__()
        self.classifier = Classifier(width, hidden, classes, dropout=dropout)
        self.pooling = pooling
        self.staged = staged

    def forward(self, features: Tensor, sizes: Tensor) -> Tensor:
        if self.pooling in ("mean_features", "distance_weighted"):
            return self.classifier.head(self.represent(features, sizes))
        logits = self.classifier(features)
        if self.pooling == "mean_logits":
            return bag_means(logits, sizes)
        shares = bag_means(logits.float().softmax(1), sizes)
        if self.pooling == "majority_vote":
            # The mean probabilities count as one more vote: they break ties, and rule out zeros.
            votes = _bag_sums(nn.functional.one_hot(logits.argmax(1), logits.shape[1]), sizes)
            shares = (votes + shares) / (sizes[:, None] + 1)
        return shares.clamp(min=_SMALLEST).log()

    def represent(self, features: Tensor, sizes: Tensor) -> Tensor:
        if self.staged:
            return self._pooled(self.classifier.represent(features), sizes)
        if self.pooling in ("mean_features", "distance_weighted"):
            return self.classifier.represent(self._pooled(features, sizes))
        return bag_means(self.classifier.represent(features), sizes)

    def patch_losses(self, features: Tensor, sizes: Tensor, labels: Tensor) -> Tensor:
        """Patches inherit the label. Each patient counts once, however many patches they have."""
        inherited = labels[owners_of(sizes)]
        losses = nn.functional.cross_entropy(self.classifier(features), inherited, reduction="none")
        return bag_means(losses, sizes)

    def patch_scores(self, features: Tensor, sizes: Tensor) -> Tensor:
        return self.classifier(features)

    def _pooled(self, features: Tensor, sizes: Tensor) -> Tensor:
        means = bag_means(features, sizes)
        if self.pooling == "mean_features":
            return means
        distances = (features - means[owners_of(sizes)]).norm(dim=1)
        weights = _bag_softmax(-distances.clamp(min=_SMALLEST).log(), sizes)
        return _bag_sums(weights[:, None] * features, sizes)


def last_layer_losses(module: Any, batch: Sequence[Tensor], labels: Tensor) -> Tensor:
    """Each patient's loss under the last layer of the module's `PatchHead`. No other learns."""
    (head,) = (layer for layer in module.modules() if isinstance(layer, PatchHead))
    with torch.no_grad():
        pooled = module.eval().represent(*batch)
    return nn.functional.cross_entropy(head.classifier.head(pooled), labels, reduction="none")


class AttentionHead(nn.Module):
    """Gated attention over a patient's patches (Ilse et al., 2018)."""

    def __init__(
        self, width: int, hidden: Sequence[int], classes: int, *, dropout: float, attention: int
    ) -> None:
        super().__init__()
        self.classifier = Classifier(width, hidden, classes, dropout=dropout)
        self.gates = nn.Linear(self.classifier.head.in_features, 2 * attention)
        self.score = nn.Linear(attention, 1, bias=False)

    def forward(self, features: Tensor, sizes: Tensor) -> Tensor:
        return self.classifier.head(self.represent(features, sizes))

    def represent(self, features: Tensor, sizes: Tensor) -> Tensor:
        weights, encoded = self._attend(features, sizes)
        return _bag_sums(weights * encoded, sizes)

    def patch_scores(self, features: Tensor, sizes: Tensor) -> Tensor:
        """Scaled so that a patient's logits are the mean over their patches."""
        weights, encoded = self._attend(features, sizes)
        return weights * sizes[owners_of(sizes), None] * self.classifier.head(encoded)

    def _attend(self, features: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        encoded = self.classifier.represent(features)
        content, gate = self.gates(encoded).chunk(2, dim=1)
        return _bag_softmax(self.score(content.tanh() * gate.sigmoid()), sizes), encoded
