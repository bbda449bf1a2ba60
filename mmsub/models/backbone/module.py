"""An image encoder that is built from plain JSON, and learns under a head on its features."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.models._bags.module import PatchHead
from mmsub.networks.torch.weights import travelling
from mmsub.slides.backbone import Backbone, timm_network, timm_options
from mmsub.slides.settings import MAX_ENCODER_PIXELS, PatchSettings
from mmsub.slides.weights import encoder_folder

_DEFAULTS = {"interpolation": "bilinear", "pooling": "pooler"}
# Some other architectures of transformers download a part of themselves when they are built.
_TRANSFORMERS = (
    *("beit", "clip_vision_model", "convnext", "convnextv2", "deit", "dinov2"),
    *("dinov2_with_registers", "dinov3_vit", "resnet", "siglip_vision_model", "swin", "vit"),
)
# How many patches' activations are held at a time. A few stay in a CPU's cache; more fill a GPU.
_PATCHES_AT_ONCE = {"cpu": 8, "cuda": 32}


class RebuiltBackbone(Backbone):
    """With random weights. The config may come from anyone, so it cannot name files or code."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        nn.Module.__init__(self)
        try:
            build = {"timm": _timm_network, "transformers": _transformers_network}
            self.network = build[config["library"]](config, _plain(config["options"]))
            self.resize, self.crop = config["resize"], config["crop"]
            recipe: dict[str, Any] = {**_DEFAULTS, **config}
            self.interpolation, self.pooling = recipe["interpolation"], recipe["pooling"]
            if not 0 < self.crop <= self.resize <= MAX_ENCODER_PIXELS:
                raise ValueError(f"its patches must be at most {MAX_ENCODER_PIXELS} pixels wide")
        except (ImportError, ValueError, TypeError, KeyError, RuntimeError) as error:
            raise MmsubError(
                f"Cannot build the fine-tuned encoder: {str(error)[:300]}. Install the versions of "
                "timm and transformers that trained it."
            ) from None
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]), persistent=False)
        # The trainer ships just the weights that require gradients.
        self.requires_grad_(True)


def encoder_config(settings: PatchSettings, weights: Path | None) -> dict[str, Any]:
    """Checks that the config and the weights that ship give the same encoder again."""
    original = Backbone(settings, weights).eval()
    network: Any = original.network
    config: dict[str, Any] = {"resize": original.resize, "crop": original.crop}
    config |= {"mean": original.mean.tolist(), "std": original.std.tolist()}
    # Left out at their defaults, which are what a config without them means.
    recipe = {"interpolation": original.interpolation, "pooling": original.pooling}
    config |= dict(recipe.items() - _DEFAULTS.items())
    published = json.loads((encoder_folder(settings.encoder, weights) / "config.json").read_bytes())
    if "architecture" in published:
        options = timm_options(published, settings)
        config |= {"library": "timm", "architecture": published["architecture"]}
        config["fixed_size"] = bool(network.pretrained_cfg.get("fixed_input_size"))
    else:
        options = network.config.to_dict()
        config |= {"library": "transformers", "architecture": options.pop("model_type")}
        config["pooler"] = getattr(network, "pooler", True) is not None
    config = json.loads(json.dumps(config | {"options": _plain(options)}))
    if not _can_stand_in(RebuiltBackbone(config).eval(), original):
        raise MmsubError(
            f"The encoder {settings.encoder!r} cannot be rebuilt from its settings and weights "
            "alone, so it cannot be fine-tuned. Use another encoder, or the patches model."
        )
    return config


@torch.no_grad()
def _can_stand_in(rebuilt: Backbone, original: Backbone) -> bool:
    ours, theirs = travelling(rebuilt), travelling(original.requires_grad_(True))
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return False
    for target, source in zip(ours, theirs, strict=True):
        target.copy_(source)
    side = original.crop
    pixels = (torch.arange(side * side * 3) % 251).to(torch.uint8).view(1, side, side, 3)
    return torch.allclose(rebuilt(pixels), original(pixels), rtol=1e-3, atol=1e-4)


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, single words and lists of them."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        if isinstance(value, str):
            return bool(re.fullmatch(r"\w*", value))
        return isinstance(value, int | float | None)

    loading = ("_", "pretrained", "checkpoint", "use_pretrained", "backbone", "dtype")
    return {k: v for k, v in options.items() if is_plain(v) and not k.startswith(loading)}


def _timm_network(config: Mapping[str, Any], options: dict[str, Any]) -> nn.Module:
    size = (3, config["crop"], config["crop"])
    defaults = {"input_size": size, "fixed_input_size": config["fixed_size"]}
    return timm_network(config["architecture"], options, defaults)


def _transformers_network(config: Mapping[str, Any], options: dict[str, Any]) -> nn.Module:
    from transformers import AutoConfig, AutoModel

    if config["architecture"] not in _TRANSFORMERS:
        raise MmsubError(
            "This transformers encoder cannot be fine-tuned. Use a timm encoder, or one of these "
            f"architectures: {', '.join(_TRANSFORMERS)}."
        )
    built = AutoConfig.for_model(config["architecture"], **options)
    network = AutoModel.from_config(built, trust_remote_code=False, dtype=torch.float32)
    if not config["pooler"]:
        network.pooler = None
    return getattr(network, "vision_model", network)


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
        setup: ArrayBundle,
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

    def train(self, mode: bool = True) -> FineTuned:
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
