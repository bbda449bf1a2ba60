"""Pretrained patch encoders, from timm or transformers."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mmsub._util.arrays import Array, Floats
from mmsub._util.devices import pick_device, quickest_type
from mmsub._util.errors import MmsubError
from mmsub.slides.encoders import PATHOLOGY_ENCODERS, Interpolation, Pooling
from mmsub.slides.feeding import Feeder
from mmsub.slides.inference import fold_batch_norms, fuse_convolutions, placed
from mmsub.slides.reader import PatchShape
from mmsub.slides.settings import PatchSettings
from mmsub.slides.weights import SAFETENSORS, encoder_folder

_LOADING_ERRORS = (OSError, ValueError, TypeError, KeyError, RuntimeError, AttributeError)


class Backbone(nn.Module):
    """A trainable encoder, in float32: uint8 patches by height by width by RGB in, features out.

    A patch is resized to `resize` pixels with `interpolation`, and its central `crop` pixels are
    the input. The libraries are handed the files that were hashed, never a folder to search.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, settings: PatchSettings, weights: Path | None = None) -> None:
        super().__init__()
        folder = encoder_folder(settings.encoder, weights)
        try:
            config = json.loads((folder / "config.json").read_bytes())
            load = _from_timm if "architecture" in config else _from_transformers
            self.network, published = load(folder, config, settings)
        except (*_LOADING_ERRORS, SafetensorError, AssertionError) as error:
            raise MmsubError(
                f"Cannot load the encoder {settings.encoder!r}: {str(error)[:300]}. Check that it "
                "is an image model, and that encoder_options holds what its model card passes."
            ) from None
        stated = settings.encoder_recipe()
        recipe = published | stated
        if missing := [f"encoder_{key}" for key in ("resize", "mean", "std") if key not in recipe]:
            raise MmsubError(
                f"The encoder {settings.encoder!r} has no preprocessor_config.json. Give the study "
                f"{', '.join(missing)}, as its model card states them."
            )
        self.crop: int = recipe.get("crop", recipe["resize"])
        self.resize: int = recipe["resize"]
        if self.crop > self.resize:
            raise MmsubError(
                f"The encoder's patches are resized to {self.resize} pixels, and cannot be cropped "
                f"to {self.crop}. Give the study both encoder_resize and encoder_crop."
            )
        self.interpolation: Interpolation = recipe.get("interpolation", "bilinear")
        takes_token = settings.preparation > 1 and has_trained_pooler(self.network)
        self.pooling: Pooling = recipe.get("pooling", "class_token" if takes_token else "pooler")
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(recipe[name]), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        network: Any = self.network
        images = ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)
        if self.pooling == "pooler":
            output = network(images)
            if not isinstance(output, Tensor):
                pooled = getattr(output, "pooler_output", None)
                output = output.last_hidden_state if pooled is None else pooled
            # Where nothing pools the tokens, the class token.
            return output[:, 0] if output.ndim == 3 else output.flatten(1)
        if hasattr(network, "forward_features"):
            tokens, before = (
                network.forward_features(images),
                getattr(network, "num_prefix_tokens", 0),
            )
        else:
            tokens = network(images).last_hidden_state
            before = 1 + getattr(network.config, "num_register_tokens", 0)
        if tokens.ndim != 3 or not before:
            raise MmsubError("The encoder has no class token. Remove encoder_pooling.")
        if self.pooling == "class_token":
            return tokens[:, 0]
        return torch.cat([tokens[:, 0].float(), tokens[:, before:].float().mean(1)], dim=1)


def has_trained_pooler(network: nn.Module) -> bool:
    """A transformers ViT passes its class token through a layer that its authors seldom use."""
    return hasattr(getattr(network, "pooler", None), "dense")


class FrozenBackbone:
    """A backbone arranged for speed, on NumPy arrays. Any number of threads may call it."""

    def __init__(self, backbone: Backbone, device: str) -> None:
        self.resize, self.crop = backbone.resize, backbone.crop
        self.interpolation = backbone.interpolation
        self.device = pick_device(device)
        self.dtype = quickest_type(self.device)
        # A small batch stays in a CPU's cache, and a large one fills a GPU.
        self.batch = 64 if self.device.type == "cuda" else 4
        fold_batch_norms(backbone.eval())
        self._backbone = placed(backbone, self.device)
        fuse_convolutions(backbone, self.device, self.dtype)
        # Most of bfloat16's error arises in the first two convolutions, which cost little.
        stem = [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)][:2]
        for layer in backbone.modules():
            if layer in stem:
                layer.forward = partial(_in_float32, layer.forward)  # type: ignore[method-assign]
            elif isinstance(layer, nn.Conv2d | nn.Linear):
                # Autocast would convert these on every batch.
                layer.to(self.dtype)
        self._feeder = Feeder(self._features, self.device, self.batch)

    def __call__(self, pixels: Array) -> Floats:
        return self._feeder(pixels)

    @staticmethod
    def resized(rgb: Array, shape: PatchShape) -> Array:
        """Five times as quick as Pillow, from which under 1% of the values differ, by 1 or 2."""
        image = torch.from_numpy(np.require(rgb, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
        image = interpolate(image, shape.resize, mode=shape.interpolation, antialias=True)
        return image[0].permute(1, 2, 0).numpy()

    def _features(self, pixels: Tensor) -> Tensor:
        reduced = self.dtype != torch.float32
        with torch.autocast(self.device.type, torch.bfloat16, reduced):
            return self._backbone(pixels).float()


def _in_float32(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return forward(inputs.float())


def timm_options(config: Mapping[str, Any], settings: PatchSettings) -> dict[str, Any]:
    """The constructor's arguments: the study's, else the model's own, else those of its name."""
    named = getattr(PATHOLOGY_ENCODERS.get(settings.encoder), "options", {})
    return {**named, **config.get("model_args", {}), **settings.encoder_options}


def timm_network(
    architecture: str, options: Mapping[str, Any], defaults: Mapping[str, Any]
) -> nn.Module:
    """One of timm's own architectures, with the weights in `defaults["file"]` or random ones."""
    import timm

    # YAML cannot hold a class, so layers are given by name, as in `mlp_layer: SwiGLUPacked`.
    arguments = {
        key: getattr(timm.layers, value, None) or getattr(nn, value, value)
        if key.endswith("_layer") and isinstance(value, str) and value[:1].isupper()
        else value
        for key, value in options.items()
        if not key.startswith(("pretrained", "checkpoint"))
    }
    # Unlike create_model, this takes nothing but the name of an architecture.
    build = timm.models.model_entrypoint(architecture)
    pretrained = "file" in defaults
    return build(pretrained, pretrained_cfg=dict(defaults), **arguments | {"num_classes": 0})


def _from_timm(
    folder: Path, config: dict[str, Any], settings: PatchSettings
) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    known = {field.name for field in dataclasses.fields(timm.models.PretrainedCfg)}
    stated = config.get("pretrained_cfg", config)
    defaults = {key: stated[key] for key in stated.keys() & known - {"source", "state_dict"}}
    # timm checks that every weight is loaded only if the file has no classifier to drop.
    is_named = settings.encoder in PATHOLOGY_ENCODERS
    classes = config.get("num_classes", defaults.get("num_classes", 0 if is_named else 1000))
    file = min(folder.glob(SAFETENSORS), key=lambda path: (len(path.name), path.name))
    defaults |= {"num_classes": classes, "file": str(file), "custom_load": False}
    options = {k: v for k, v in timm_options(config, settings).items() if v is not None}
    network = timm_network(config["architecture"], options, defaults)
    data = timm.data.resolve_model_data_config(network)
    crop = data["input_size"][-1]
    sides = {"resize": round(crop / data["crop_pct"]), "crop": crop}
    return network, sides | {"mean": data["mean"], "std": data["std"]}


def _from_transformers(
    folder: Path, config: dict[str, Any], settings: PatchSettings
) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # These keys would have transformers download a kernel, or a part of the model.
    fetching = ("_", "attn_impl", "experts_impl", "backbone", "use_pretrained", "quantization")
    values = {k: v for k, v in config.items() if not k.startswith(fetching)}
    built = transformers.AutoConfig.for_model(**values)
    kind: Any = transformers.MODEL_MAPPING[type(built)]
    arguments = {}
    for key, value in settings.encoder_options.items():
        if key in inspect.signature(kind).parameters or key == "attn_implementation":
            arguments[key] = value
        elif hasattr(built, key) and not key.startswith(fetching):
            setattr(built, key, value)
        elif key != "num_classes":
            raise ValueError(f"it takes no {key}")
    state = {k: v for file in folder.glob(SAFETENSORS) for k, v in load_file(file).items()}
    network, loaded = kind.from_pretrained(
        None,
        config=built,
        state_dict=state,
        dtype=torch.float32,
        output_loading_info=True,
        **arguments,
    )
    # transformers fills what the file lacks with random numbers.
    missing = {key for key in loaded["missing_keys"] if not key.startswith("pooler.")}
    if missing:
        raise ValueError(f"its weights lack {min(missing)}")
    if loaded["missing_keys"]:
        network.pooler = None
    return getattr(network, "vision_model", network), _preprocessing(folder)


def _preprocessing(folder: Path) -> dict[str, Any]:
    path = folder / "preprocessor_config.json"
    if not path.is_file():
        return {}
    processor = json.loads(path.read_bytes())
    recipe = {"mean": processor["image_mean"], "std": processor["image_std"]}
    recipe["resize"] = _side(processor["size"])
    if processor.get("do_center_crop"):
        recipe["crop"] = min(_side(processor["crop_size"]), recipe["resize"])
    return recipe


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
