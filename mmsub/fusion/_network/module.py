"""The fusion networks. Each takes who has which modality, then one array for each modality."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmsub.networks.torch.layers import Classifier


def _normalised(part: Tensor) -> Tensor:
    """Representations differ in scale from one model to another."""
    return nn.functional.rms_norm(part, part.shape[1:], eps=1e-6)


class Concatenation(nn.Module):
    """An absent modality is zeros, and a flag says that it is absent."""

    def __init__(
        self,
        widths: Sequence[int],
        hidden: Sequence[int],
        classes: int,
        *,
        dropout: float,
        normalise: bool,
    ) -> None:
        super().__init__()
        self.classifier = Classifier(sum(widths) + len(widths), hidden, classes, dropout=dropout)
        self.normalise = normalise

    def forward(self, present: Tensor, *parts: Tensor) -> Tensor:
        seen = [
            (_normalised(part) if self.normalise else part) * has[:, None]
            for part, has in zip(parts, present.T, strict=True)
        ]
        return self.classifier(torch.cat([*seen, (~present).float()], dim=1))


class TokenEncoder(nn.Module):
    """No token attends to an absent modality."""

    def __init__(
        self,
        widths: Sequence[int],
        classes: int,
        *,
        layers: int,
        width: int,
        heads: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(size, width) for size in widths)
        self.class_token = nn.Parameter(0.02 * torch.randn(width))
        # Normalising first lets a deep encoder train without a warm-up.
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.classifier = Classifier(width, [width], classes, dropout=dropout)

    def forward(self, present: Tensor, *parts: Tensor) -> Tensor:
        projected = [
            project(_normalised(part)).float()
            for project, part in zip(self.projections, parts, strict=True)
        ]
        tokens = torch.stack([*projected, self.class_token.expand_as(projected[0])], dim=1)
        hidden = nn.functional.pad(~present, (0, 1), value=False)
        for layer in self.layers:
            tokens = layer(tokens, src_key_padding_mask=hidden)
        return self.classifier(self.norm(tokens[:, -1]))
