"""From a slide to the features of its richest patches."""

import json
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from mmsub.errors import MmsubError
from mmsub.files import replacing
from mmsub.slides.feature_files import FORMAT_VERSION
from mmsub.slides.patches import choose_patches
from mmsub.slides.reader import Slide, UnreadableRegion
from mmsub.slides.settings import TEXTURE_ENCODER, PatchSettings
from mmsub.slides.survey import Survey
from mmsub.slides.texture import TextureEncoder
from mmsub.slides.threads import ahead
from mmsub.types import Array, Floats, Integers

_MAX_ENLARGEMENT = 3


class Encoder(Protocol):
    resize: int
    crop: int
    batch: int

    def __call__(self, pixels: Array) -> Floats: ...


class PatchEncoding:
    """Holds the encoder, and turns one slide after another into a file of features."""

    def __init__(self, settings: PatchSettings, weights: Path | None, device: str) -> None:
        self.settings = settings
        self.encoder: Encoder = TextureEncoder()
        if settings.encoder != TEXTURE_ENCODER:
            from mmsub.slides.backbone import Backbone, FrozenBackbone

            self.encoder = FrozenBackbone(Backbone(settings, weights), device)

    def check(self, slide: Slide) -> None:
        coarsest = _MAX_ENLARGEMENT * self.settings.patch_microns / self.encoder.resize
        slide.require_scale(coarsest, f"patches of {self.settings.patch_microns:g} µm")

    def write(
        self, survey: Survey, path: Path, *, digest: str, threads: int, **_: Any
    ) -> tuple[Integers, str]:
        """Return the patches used, and a few words on the result."""
        while True:
            cells, shares = choose_patches(survey, self.settings.patches_per_patient, threads)
            features = self._encode(survey, cells, threads)
            # Damage on the finest level shows only now, and others must take those places.
            if not survey.damaged[tuple(cells.T)].any():
                break
        layout = self.settings.model_dump(exclude={"encoder"})
        layout |= {"weights": digest, "resize": self.encoder.resize, "crop": self.encoder.crop}
        with replacing(path) as temporary, h5py.File(temporary, "w") as file:
            file.attrs["mmsub_format_version"] = FORMAT_VERSION
            file.attrs["mmsub_layout"] = json.dumps(layout, sort_keys=True)
            file.attrs["microns_per_pixel"] = survey.slide.microns_per_pixel
            file["features"], file["tissue"] = features, shares
            file["coords"] = survey.boxes(cells)[:, :2]
            file["coords"].attrs["patch_size_level0"] = round(survey.side)
        return cells, f"{len(cells)} patches"

    def _encode(self, survey: Survey, cells: Integers, threads: int) -> Floats:
        if not len(cells):
            raise survey.no_tissue()
        encoder, boxes = self.encoder, survey.boxes(cells)

        def read(row: int) -> Array:
            try:
                return survey.slide.read_patch(boxes[row], encoder.resize, encoder.crop)
            except UnreadableRegion:
                survey.mark_damaged(boxes[row, None])
                return np.zeros((encoder.crop, encoder.crop, 3), np.uint8)

        def read_batch(start: int) -> Array:
            return np.stack([read(row) for row in range(len(cells))[start : start + encoder.batch]])

        batches = ahead(read_batch, range(0, len(cells), encoder.batch), min(threads, 8))
        features = np.concatenate([encoder(batch) for batch in batches])
        if not np.isfinite(features).all():
            raise MmsubError("The encoder gave features that are not finite. Check its weights.")
        return features
