"""Turning a slide's chosen patches into a file of features."""

import itertools
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Protocol

import cv2
import h5py
import numpy as np

from mmsub._util.arrays import Array, Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub._util.files import replacing
from mmsub._util.progress import log
from mmsub.slides.choosing import Cell, PatchChoice, by_place
from mmsub.slides.encoders import PATHOLOGY_ENCODERS, TEXTURE_ENCODER, Interpolation
from mmsub.slides.feature_files import FORMAT_VERSION, MAX_PATCHES
from mmsub.slides.overview import Overview
from mmsub.slides.reader import PatchShape, Slide, UnreadableRegion, resized_by_pillow
from mmsub.slides.settings import PatchSettings
from mmsub.slides.threads import BATCHES_IN_FLIGHT, ahead, logged
from mmsub.slides.tissue import eosin, haematoxylin

_MAX_ENLARGEMENT = 3
_VALUES_PER_CHUNK = 1 << 16


class TextureEncoder:
    resize = crop = 128
    interpolation: Interpolation = "bilinear"
    batch = 16
    resized = staticmethod(resized_by_pillow)

    def __call__(self, pixels: Array) -> Floats:
        features = [_describe(haematoxylin(rgb)) + _describe(eosin(rgb)) for rgb in pixels]
        return np.array(features, np.float32)


def _describe(stain: Array) -> list[float]:
    ordered = np.sort(stain, axis=None)
    features = [stain.mean(), stain.std(), *ordered[[len(ordered) // 20, -len(ordered) // 20]]]
    for _ in range(4):
        coarser = cv2.pyrDown(stain)
        detail = stain - cv2.pyrUp(coarser)
        features += [np.abs(detail).mean(), detail.std()]
        stain = coarser
    return features


class Encoder(PatchShape, Protocol):
    batch: int

    def resized(self, rgb: Array, shape: PatchShape, /) -> Array: ...

    def __call__(self, pixels: Array) -> Floats: ...


class PatchEncoding:
    """Holds the encoder, and turns one slide after another into a file of features."""

    def __init__(self, settings: PatchSettings, weights: Path | None, device: str) -> None:
        self.settings = settings
        self.encoder: Encoder = TextureEncoder()
        self._changed_pooling = False
        if settings.encoder != TEXTURE_ENCODER:
            from mmsub.slides.backbone import Backbone, FrozenBackbone, has_trained_pooler

            backbone = Backbone(settings, weights)
            self._changed_pooling = has_trained_pooler(backbone.network)
            self.encoder = FrozenBackbone(backbone, device)

    def matches_first_preparation(self) -> bool:
        return not self._changed_pooling

    def check(self, slide: Slide) -> None:
        coarsest = _MAX_ENLARGEMENT * self.settings.patch_microns / self.encoder.resize
        slide.require_scale(coarsest, f"patches of {self.settings.patch_microns:g} µm")

    def write(
        self, overview: Overview, path: Path, *, digest: str, threads: int, **_: Any
    ) -> tuple[Integers, str]:
        """Return the patches used, and a few words on the result."""
        choice = PatchChoice(overview, threads)
        with replacing(path) as temporary, tempfile.TemporaryFile(dir=temporary.parent) as scratch:
            cells, shares, rows = self._encode_richest(choice, scratch)
            with h5py.File(temporary, "w") as file:
                file.attrs["mmsub_format_version"] = FORMAT_VERSION
                file.attrs["mmsub_layout"] = json.dumps(self._layout(digest), sort_keys=True)
                file.attrs["microns_per_pixel"] = overview.slide.microns_per_pixel
                file["tissue"] = shares
                file["coords"] = overview.boxes(cells)[:, :2]
                file["coords"].attrs["patch_size_level0"] = round(overview.side)
                features = np.memmap(scratch, np.float32, "r").reshape(rows.max() + 1, -1)
                self._copy_features(features, rows[tuple(cells.T)], file)
        return cells, f"{len(cells)} patches"

    def _layout(self, digest: str) -> dict[str, Any]:
        layout = self.settings.recorded() | self.settings.encoder_recipe()
        # The hash of the weights stands for the encoder, whose name may be a path.
        del layout["encoder"]
        return layout | {
            "weights": digest,
            "resize": self.encoder.resize,
            "crop": self.encoder.crop,
        }

    def _encode_richest(
        self, choice: PatchChoice, scratch: IO[bytes]
    ) -> tuple[Integers, Floats, Integers]:
        """The patches, best first, their tissue shares, and a grid of their rows in `scratch`.

        Patches are encoded in the slide's own order. Where all are wanted, each is tested as it is
        read, so that the encoder does not wait for the tests.
        """
        wanted = self.settings.patches_per_patient
        count = MAX_PATCHES if wanted == "all" else wanted
        rows = np.full(choice.overview.damaged.shape, -1)

        def store(cells: Integers) -> None:
            encoded = self._encoded(choice, cells[rows[tuple(cells.T)] < 0])
            for row, (cell, features) in enumerate(encoded, rows.max() + 1):
                rows[cell] = row
                scratch.write(features.tobytes())
            scratch.flush()

        if wanted == "all":
            store(choice.candidates())
        while True:
            cells, shares = choice.richest(count)
            if not len(cells):
                raise choice.overview.no_tissue()
            store(cells)
            # Damage on the finest level shows only now, and others may take those places.
            if rows[tuple(cells.T)].min() >= 0:
                return cells, shares, rows

    def _encoded(self, choice: PatchChoice, cells: Integers) -> Iterator[tuple[Cell, Floats]]:
        """The features of those patches that pass the test and can be read."""
        encoder, overview = self.encoder, choice.overview

        def read(cell: Cell) -> Array | None:
            if not choice.passes(cell):
                return None
            boxes = overview.boxes(np.array([cell]))
            try:
                return overview.slide.read_patch(boxes[0], encoder, encoder.resized)
            except UnreadableRegion:
                overview.mark_damaged(boxes)
                return None

        def encode(batch: tuple[tuple[Cell, Any], ...]) -> Iterator[tuple[Cell, Floats]]:
            cells, patches = zip(*batch, strict=True)
            features = encoder(np.stack(patches))
            if not np.isfinite(features).all():
                raise MmsubError(
                    "The encoder gave features that are not finite. Check its weights."
                )
            return zip(cells, features, strict=True)

        patches = (pair for pair in by_place(read, cells, choice.threads) if pair[1] is not None)
        batches = itertools.batched(patches, encoder.batch, strict=False)
        encoded = ahead(encode, batches, BATCHES_IN_FLIGHT)
        total = math.ceil(len(cells) / encoder.batch)
        for batch in logged(encoded, f"{overview.slide.path.name}: batch", total):
            yield from batch

    def _copy_features(self, features: Floats, rows: Integers, file: h5py.File) -> None:
        width, named = features.shape[1], PATHOLOGY_ENCODERS.get(self.settings.encoder)
        if named and width != named.width and not self.settings.encoder_pooling:
            log.warning(
                "These weights give %d features, and the published %s gives %d. Check them.",
                *(width, self.settings.encoder, named.width),
            )
        step = min(len(rows), max(_VALUES_PER_CHUNK // width, 1))
        table = file.create_dataset(
            "features", (len(rows), width), np.float32, chunks=(step, width)
        )
        for start in range(0, len(rows), step):
            table[start : start + step] = features[rows[start : start + step]]
