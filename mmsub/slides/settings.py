"""How slides become patch features and graphs. All sites of a study share these settings."""

import hashlib
import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from mmsub._util.extras import require_extras
from mmsub.settings import Settings

type Microns = Annotated[float, Field(gt=0)]
# Scanners work inside this range. A print resolution, such as 72 dpi, is far outside it.
FINEST_SCALE, COARSEST_SCALE = 0.08, 8.0
TEXTURE_ENCODER = "colour_texture"
MAX_RADIUS_IN_PATCHES = 10
NUCLEUS_TYPES = {
    "watershed": ("small", "medium", "large"),
    "hovernet": ("neoplastic", "inflammatory", "connective", "dead", "epithelial"),
}
# What is measured on each nucleus, and the highest plausible mean over a patch.
NUCLEUS_MEASURES = {"area": 120.0, "elongation": 3.0, "haematoxylin": 2.0, "texture": 0.6}


class SlideSettings(Settings):
    """What both representations need: the grid of patches and the tissue test."""

    product: ClassVar[str]

    patch_microns: Microns = Field(ge=32, le=1024)
    saturation_threshold: int = Field(default=20, ge=1, le=254)
    min_tissue: float = Field(default=0.05, ge=0, lt=1)

    @classmethod
    def of(cls, modality: SlideSettings) -> Self:
        """Just these settings, from a modality that has others too."""
        return cls(**{name: getattr(modality, name) for name in cls.model_fields})

    def cache_name(self) -> str:
        digest = hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode())
        return f"{self.product}-{digest.hexdigest()[:12]}"


class PatchSettings(SlideSettings):
    product = "image"

    patch_microns: Microns = Field(default=256.0, ge=32, le=1024)
    patches_per_patient: int = Field(default=50, ge=1, le=10_000)
    encoder: str = Field(default="inception_v3", min_length=1)
    encoder_options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _options_load_nothing(self) -> Self:
        # timm would unpickle the file that one of these names.
        if any(key.startswith(("checkpoint", "pretrained")) for key in self.encoder_options):
            raise ValueError("encoder_options cannot name weights. Use weights in the data file.")
        return self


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


def require_slides_extra() -> None:
    require_extras("Reading slide files", "slides")
