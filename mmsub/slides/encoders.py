"""The encoders that a study can name in one word, each with the recipe that its authors give."""

from dataclasses import dataclass, field
from typing import Any, Literal

type Interpolation = Literal["bilinear", "bicubic"]
type Pooling = Literal["pooler", "class_token", "class_and_mean"]
type Channels = tuple[float, float, float]

TEXTURE_ENCODER = "colour_texture"
# These take their whole recipe from the files that are published with them.
PAPER_ENCODERS = {
    "inception_v3": "timm/inception_v3.tv_in1k",
    "vgg16": "timm/vgg16.tv_in1k",
    "dinov2": "facebook/dinov2-small",
}


@dataclass(frozen=True, kw_only=True)
class PathologyEncoder:
    """A patch of `patch_microns` is resized to `resize` pixels, and cropped to `crop`.

    Attributes:
        options: Constructor arguments, for whatever the model's `config.json` does not state.
        width: How many features the published model gives.
    """

    repository: str
    patch_microns: float
    width: int
    options: dict[str, Any] = field(default_factory=dict)
    resize: int = 224
    crop: int = 224
    interpolation: Interpolation = "bilinear"
    mean: Channels = (0.485, 0.456, 0.406)
    std: Channels = (0.229, 0.224, 0.225)
    pooling: Pooling = "class_token"
    licence: str = "Not known to mmsub. See its model card."


_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU"}
_NON_COMMERCIAL = "CC BY-NC-ND 4.0, so not for commercial use"

PATHOLOGY_ENCODERS = {
    "uni": PathologyEncoder(
        repository="MahmoodLab/UNI",
        options={"init_values": 1e-5, "dynamic_img_size": True},
        patch_microns=128,
        width=1024,
        licence=_NON_COMMERCIAL,
    ),
    "uni2-h": PathologyEncoder(
        repository="MahmoodLab/UNI2-h",
        options={
            "img_size": 224,
            "patch_size": 14,
            "depth": 24,
            "num_heads": 24,
            "embed_dim": 1536,
            "mlp_ratio": 5.33334,
            "init_values": 1e-5,
            "reg_tokens": 8,
            "no_embed_class": True,
            "dynamic_img_size": True,
            **_SWIGLU,
        },
        patch_microns=128,
        width=1536,
        licence=_NON_COMMERCIAL,
    ),
    "virchow2": PathologyEncoder(
        repository="paige-ai/Virchow2",
        options=_SWIGLU,
        patch_microns=112,
        interpolation="bicubic",
        pooling="class_and_mean",
        width=2560,
    ),
    **{
        f"h-optimus-{version}": PathologyEncoder(
            repository=f"bioptimus/H-optimus-{version}",
            options={"init_values": 1e-5, "dynamic_img_size": False},
            patch_microns=112,
            mean=(0.707223, 0.578729, 0.703617),
            std=(0.211883, 0.230117, 0.177517),
            width=1536,
        )
        for version in (0, 1)
    },
    "gigapath": PathologyEncoder(
        repository="prov-gigapath/prov-gigapath",
        patch_microns=128,
        resize=256,
        interpolation="bicubic",
        pooling="pooler",
        width=1536,
    ),
    "phikon-v2": PathologyEncoder(repository="owkin/phikon-v2", patch_microns=112, width=1024),
    "midnight": PathologyEncoder(
        repository="kaiko-ai/midnight",
        patch_microns=112,
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        pooling="class_and_mean",
        width=3072,
    ),
}
