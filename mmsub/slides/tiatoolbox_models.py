"""tiatoolbox's pretrained networks, rearranged to give the same outputs sooner."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tiatoolbox import rcParam
from tiatoolbox.models.architecture.hovernet import HoVerNet, TFSamepaddingLayer
from tiatoolbox.models.architecture.unet import UNetModel
from torch import nn

from mmsub.errors import MmsubError
from mmsub.slides.inference import fold_batch_norms, pick_device, placed, quickest_type
from mmsub.slides.weights import TIATOOLBOX_MODELS, tiatoolbox_weights
from mmsub.types import Array


def architecture(model: str) -> nn.Module:
    """`hovernet` or `bcss`, untrained, as tiatoolbox defines it."""
    options = rcParam["pretrained_model_info"][TIATOOLBOX_MODELS[model]]["architecture"]["kwargs"]
    return {"hovernet": HoVerNet, "bcss": UNetModel}[model](**options)


class QuickNetwork:
    """Takes uint8 images by height by width by RGB."""

    def __init__(self, model: str, weights: Path | None, device: str) -> None:
        self.device = pick_device(device)
        self.dtype = quickest_type(self.device)
        network = trained_network(model, weights)
        _pad_inside_convolutions(network)
        fold_batch_norms(network)
        # tiatoolbox's own upsampling is a matrix product that fails in bfloat16 on a CPU.
        network.upsample2x = nn.Upsample(scale_factor=2)
        # Wrapped, because tiatoolbox's own `to` takes only a device.
        self._network = placed(nn.Sequential(network), self.device).to(self.dtype)

    @torch.inference_mode()
    def __call__(self, images: Array) -> Any:
        pixels = torch.from_numpy(np.ascontiguousarray(images)).to(self.device, self.dtype)
        return self._network(pixels.permute(0, 3, 1, 2))


def trained_network(model: str, weights: Path | None) -> nn.Module:
    network, path = architecture(model), tiatoolbox_weights(model, weights)
    try:
        network.load_state_dict(load_file(path))
    except (RuntimeError, SafetensorError):
        raise MmsubError(
            f"{path} does not hold just this network's weights. Download it again."
        ) from None
    return network.eval()


def _pad_inside_convolutions(network: nn.Module) -> None:
    """A separate padding layer copies its whole input."""
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for position, (name, layer) in enumerate(children):
            if isinstance(layer, TFSamepaddingLayer) and layer.stride == 1:
                children[position + 1][1].padding = (layer.ksize // 2,) * 2  # type: ignore[assignment]
                setattr(parent, name, nn.Identity())
