"""Pretrained patch encoders, from timm or transformers."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmsub._util.arrays import Array, Floats
from mmsub._util.devices import pick_device, quickest_type
from mmsub._util.errors import MmsubError
from mmsub.slides.inference import fold_batch_norms, placed
from mmsub.slides.settings import PatchSettings
from mmsub.slides.weights import encoder_folder


class Backbone(nn.Module):
    """A trainable encoder, in float32: uint8 patches by height by width by RGB in, features out.

    A patch is resized to `resize` pixels, and its central `crop` pixels are the input.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, settings: PatchSettings, weights: Path | None = None) -> None:
        super().__init__()
        folder = encoder_folder(settings.encoder, weights)
        try:
            is_timm = "architecture" in json.loads((folder / "config.json").read_bytes())
            load = _from_timm if is_timm else _from_transformers
            self.network, self.resize, self.crop, mean, std = load(folder, settings.encoder_options)
        except (OSError, ValueError, TypeError, KeyError, RuntimeError, AttributeError) as error:
            raise MmsubError(
                f"Cannot load the encoder {settings.encoder!r}: {str(error)[:300]}. Check that it "
                "is an image model, and that encoder_options holds what its model card passes."
            ) from None
        self.register_buffer("mean", 255 * torch.tensor(mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.network(((pixels - self.mean) / self.std).permute(0, 3, 1, 2))
        if not isinstance(output, Tensor):
            pooled = getattr(output, "pooler_output", None)
            output = output.last_hidden_state if pooled is None else pooled
        # From a sequence of tokens, the class token.
        return output[:, 0] if output.ndim == 3 else output.flatten(1)


class FrozenBackbone:
    """A backbone arranged for speed, on NumPy arrays."""

    def __init__(self, backbone: Backbone, device: str) -> None:
        self.resize, self.crop = backbone.resize, backbone.crop
        self.device = pick_device(device)
        self.dtype = quickest_type(self.device)
        # A small batch stays in a CPU's cache, and a large one fills a GPU.
        self.batch = 64 if self.device.type == "cuda" else 4
        fold_batch_norms(backbone.eval())
        self._backbone = placed(backbone, self.device)
        # Most of bfloat16's error arises in the first two convolutions, which cost little.
        stem = [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)][:2]
        for layer in backbone.modules():
            if layer in stem:
                layer.forward = partial(_in_float32, layer.forward)  # type: ignore[method-assign]
            elif isinstance(layer, nn.Conv2d | nn.Linear):
                # Autocast would convert these on every batch.
                layer.to(self.dtype)

    def __call__(self, pixels: Array) -> Floats:
        reduced = torch.autocast(self.device.type, torch.bfloat16, self.dtype != torch.float32)
        with torch.inference_mode(), reduced:
            return self._backbone(torch.from_numpy(pixels).to(self.device)).float().cpu().numpy()


def _in_float32(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return forward(inputs.float())


def _from_timm(folder: Path, options: dict[str, Any]) -> tuple[Any, ...]:
    import timm

    # YAML cannot hold a class, so layers are given by name, as in `mlp_layer: SwiGLUPacked`.
    options = {
        key: getattr(timm.layers, value, None) or getattr(nn, value, value)
        if key.endswith("_layer") and isinstance(value, str) and value[:1].isupper()
        else value
        for key, value in options.items()
    }
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **options)
    config = timm.data.resolve_model_data_config(network)
    crop = config["input_size"][-1]
    return network, round(crop / config["crop_pct"]), crop, config["mean"], config["std"]


def _from_transformers(folder: Path, options: dict[str, Any]) -> tuple[Any, ...]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network, loaded = transformers.AutoModel.from_pretrained(
        folder,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
        **options,
    )
    # transformers fills what the file lacks with random numbers.
    missing = {key for key in loaded["missing_keys"] if not key.startswith("pooler.")}
    if missing:
        raise ValueError(f"its weights lack {min(missing)}")
    if loaded["missing_keys"]:
        network.pooler = None
    processor = json.loads((folder / "preprocessor_config.json").read_bytes())
    resize = crop = _side(processor["size"])
    if processor.get("do_center_crop"):
        crop = min(_side(processor["crop_size"]), resize)
    network = getattr(network, "vision_model", network)
    return network, resize, crop, processor["image_mean"], processor["image_std"]


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
