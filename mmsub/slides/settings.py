"""How slides become patch features and graphs. All sites of a study share these settings."""

import hashlib
import json
import re
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from mmsub._util.extras import require_extras
from mmsub.settings import Settings
from mmsub.slides.encoders import PATHOLOGY_ENCODERS, Channels, Interpolation, Pooling

type Microns = Annotated[float, Field(gt=0)]
# Scanners work inside this range. A print resolution, such as 72 dpi, is far outside it.
FINEST_SCALE, COARSEST_SCALE = 0.08, 8.0
# 1 ignores colour profiles, and takes a ViT's pooler. Models that were trained on it keep it.
PREPARATION: Final = 2
MAX_ENCODER_PIXELS = 2048
_RECIPE = ("resize", "crop", "interpolation", "mean", "std", "pooling")
MAX_RADIUS_IN_PATCHES = 10
NUCLEUS_TYPES = {
    "watershed": ("small", "medium", "large"),
    "hovernet": ("neoplastic", "inflammatory", "connective", "dead", "epithelial"),
}
# What is measured on each nucleus, and the highest plausible mean over a patch.
NUCLEUS_MEASURES = {"area": 120.0, "elongation": 3.0, "haematoxylin": 2.0, "texture": 0.6}


def _later_key(default: Any = None, **limits: Any) -> Any:
    """Left out of dumps at its default, so that fingerprints and cache names stay as they were."""
    return Field(default=default, exclude_if=lambda value: value == default, **limits)


class SlideSettings(Settings):
    """What both representations need: the grid of patches and the tissue test."""

    product: ClassVar[str]

    patch_microns: Microns = Field(ge=32, le=1024)
    saturation_threshold: int = Field(default=20, ge=1, le=254)
    min_tissue: float = Field(default=0.05, ge=0, lt=1)
    preparation: Literal[1, 2] = _later_key(PREPARATION)

    @classmethod
    def of(cls, modality: SlideSettings) -> Self:
        """Just these settings, from a modality that has others too."""
        return cls(**{name: getattr(modality, name) for name in cls.model_fields})

    def first_preparation(self) -> Self:
        return self.model_copy(update={"preparation": 1})

    def recorded(self) -> dict[str, Any]:
        """The settings as a cache's files record them. Version 1 recorded no version."""
        return self.model_dump(exclude={"preparation"}) | self.recorded_version()

    def recorded_version(self) -> dict[str, int]:
        return {"preparation": self.preparation} if self.preparation > 1 else {}

    def cache_name(self) -> str:
        digest = hashlib.sha256(json.dumps(self.recorded(), sort_keys=True).encode())
        return f"{self.product}-{digest.hexdigest()[:12]}"


class PatchSettings(SlideSettings):
    product = "image"

    patch_microns: Microns = Field(default=256.0, ge=32, le=1024)
    patches_per_patient: PositiveInt | Literal["all"] = 50
    encoder: str = Field(default="inception_v3", min_length=1)
    encoder_options: dict[str, Any] = Field(default_factory=dict)
    encoder_resize: int | None = _later_key(ge=1, le=MAX_ENCODER_PIXELS)
    encoder_crop: int | None = _later_key(ge=1, le=MAX_ENCODER_PIXELS)
    encoder_interpolation: Interpolation | None = _later_key()
    encoder_mean: Channels | None = _later_key()
    encoder_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = _later_key()
    encoder_pooling: Pooling | None = _later_key()

    @model_validator(mode="before")
    @classmethod
    def _named_encoders_bring_their_patch(cls, values: Any) -> Any:
        name = str(values.get("encoder")).lower() if isinstance(values, dict) else ""
        if name not in PATHOLOGY_ENCODERS:
            return values
        return {"patch_microns": PATHOLOGY_ENCODERS[name].patch_microns, **values, "encoder": name}

    @field_validator("encoder_options")
    @classmethod
    def _options_load_nothing(cls, options: dict[str, Any]) -> dict[str, Any]:
        names_weights = any(key.startswith(("checkpoint", "pretrained")) for key in options)
        if names_weights or "/" in str(options):
            raise ValueError("They cannot name weights or files. Use weights in the data file.")
        # YAML reads 1e-5 as text, and only 1.0e-5 as a number.
        return {
            key: float(value) if re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", str(value)) else value
            for key, value in options.items()
        }

    def encoder_recipe(self) -> dict[str, Any]:
        """What the study or the encoder's name says. The encoder's own files supply the rest."""
        named = PATHOLOGY_ENCODERS.get(self.encoder)
        stated = {
            key: getattr(self, f"encoder_{key}") or getattr(named, key, None) for key in _RECIPE
        }
        return {key: value for key, value in stated.items() if value}


class GraphSettings(SlideSettings):
    """The defaults are the paper's figures, which are in pixels of 0.25 µm."""

    product = "graph"

    patch_microns: Microns = Field(default=128.0, ge=32, le=1024)
    tissue: Literal["saturation", "bcss"] = "saturation"
    detector: Literal["watershed", "hovernet"] = "watershed"
    cluster_radius_microns: Microns = 500.0
    distance_decay_per_micron: float = Field(default=0.004, ge=0)
    feature_decay: float = Field(default=0.001, ge=0)
    cluster_cut: float = Field(default=0.8, ge=0, lt=1)
    edge_limit_microns: Microns = 1000.0

    @model_validator(mode="after")
    def _radius_is_local(self) -> Self:
        if self.cluster_radius_microns > MAX_RADIUS_IN_PATCHES * self.patch_microns:
            raise ValueError(
                f"cluster_radius_microns is over the limit of {MAX_RADIUS_IN_PATCHES} patches. "
                "Lower it, or raise patch_microns."
            )
        return self

    def node_feature_names(self) -> list[str]:
        counts = [f"{name} nuclei" for name in NUCLEUS_TYPES[self.detector]]
        return [*counts, *(f"nuclear {name}" for name in NUCLEUS_MEASURES), "nuclear area SD"]


def with_preparation(study: Any, default: int) -> dict[str, Any]:
    """A model's stored study leaves `preparation` out where it was the `default` of its day."""
    modalities = {
        name: {"preparation": default} | own if own["kind"] in ("image", "graph") else own
        for name, own in dict(study["modalities"]).items()
    }
    return study | {"modalities": modalities}


def require_slides_extra() -> None:
    require_extras("Reading slide files", "slides")
