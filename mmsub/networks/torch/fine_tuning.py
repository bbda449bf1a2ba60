"""An image encoder that learns, under a head on its patch features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from mmsub.networks.torch.pooling import PatchHead
from mmsub.parcel import Parcel

# How many patches' activations are held at a time. A few stay in a CPU's cache; more fill a GPU.
_PATCHES_AT_ONCE = {"cpu": 8, "cuda": 32}


class FineTuned(nn.Module):
    """Takes the pixels of a batch's patches, and the size of each bag.

    Args:
        tuned_share: The share of the encoder's weights, from its last layer down, that learn.
        head_gain: The head's weights are this many times those that the optimiser moves.
    """

    kept: Tensor
    mean: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        head: PatchHead,
        setup: Parcel,
        *,
        tuned_share: float,
        head_gain: float,
    ) -> None:
        super().__init__()
        self.encoder, self.head = encoder.eval(), head
        self.register_buffer("kept", torch.tensor(setup["kept"]))
        self.register_buffer("mean", torch.tensor(setup["mean"], dtype=torch.float32))
        # One scale for all: a feature that hardly varies now may wake up as the encoder learns.
        self.scale = float(np.sqrt(np.mean(setup["scale"] ** 2)))
        parameters = list(encoder.parameters())
        ends = np.cumsum([parameter.numel() for parameter in parameters])
        self._fixed = parameters[: np.searchsorted(ends, (1 - tuned_share) * ends[-1], "right")]
        for layer in [layer for layer in head.modules() if isinstance(layer, nn.Linear)]:
            for name in ("weight", "bias"):
                parametrize.register_parametrization(layer, name, _Gain(head_gain))

    def train(self, mode: bool = True) -> "FineTuned":
        """BatchNorm keeps its pretrained statistics: a batch is a few patients of one site."""
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        return self.head(self._features(pixels), sizes)

    def represent(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        return self.head.represent(self._features(pixels), sizes)

    def patch_losses(self, pixels: Tensor, sizes: Tensor, labels: Tensor) -> Tensor:
        return self.head.patch_losses(self._features(pixels), sizes, labels)

    def patch_scores(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        return self.head.patch_scores(self._features(pixels), sizes)

    def _features(self, pixels: Tensor) -> Tensor:
        """The backward pass encodes each part but the last again, so memory ignores bag sizes."""
        *earlier, last = pixels.split(_PATCHES_AT_ONCE[pixels.device.type])
        parts = [checkpoint(self._encode, part, use_reentrant=False) for part in earlier]
        features = torch.cat([*parts, self._encode(last)]).float()
        return (features[:, self.kept] - self.mean) / self.scale

    def _encode(self, pixels: Tensor) -> Tensor:
        with _without_gradients(self._fixed):
            return self.encoder(pixels)


@contextmanager
def _without_gradients(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Only for the block: the trainer ships just the weights that require gradients."""
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


class _Gain(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, stored: Tensor) -> Tensor:
        return stored * self.gain

    def right_inverse(self, weights: Tensor) -> Tensor:
        return weights / self.gain
