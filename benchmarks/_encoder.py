"""InceptionV3 as a peer's user would tune it. LazySlide's environment imports this too."""

from collections.abc import Callable
from functools import cache
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torchvision.transforms import v2


@cache
def plain_encoder(
    weights: str, number_type: str, device: str
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The paper's transform, and the network with the channels last, warmed up."""
    dtype = getattr(torch, number_type)
    network = timm.create_model("inception_v3", num_classes=0).eval()
    network.load_state_dict(load_file(weights), strict=False)
    network.to(device, memory_format=torch.channels_last)
    # torchvision resizes bytes with the channels last far sooner than Pillow does.
    steps = [lambda rgb: torch.tensor(rgb).permute(2, 0, 1), v2.Resize(342), v2.CenterCrop(299)]
    transform = v2.Compose([*steps, lambda pixels: pixels / 127.5 - 1])
    network.to(dtype)

    @torch.inference_mode()
    def encode(images: torch.Tensor) -> torch.Tensor:
        return network(images.to(device, dtype, memory_format=torch.channels_last)).float()

    encode(torch.zeros(4, 3, 299, 299))
    return transform, encode
