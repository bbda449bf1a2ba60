"""Choosing a slide's most tissue-rich patches, and turning them into features."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import cv2
import h5py
import numpy as np

from mmsub._util.arrays import Array, Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub._util.files import replacing
from mmsub.slides.feature_files import FORMAT_VERSION
from mmsub.slides.overview import Overview
from mmsub.slides.reader import Slide, UnreadableRegion
from mmsub.slides.settings import TEXTURE_ENCODER, PatchSettings
from mmsub.slides.threads import ahead
from mmsub.slides.tissue import TEST_MICRONS_PER_PIXEL, eosin, haematoxylin, pen_ink, saturation

MAX_INK = 0.1
_WORTHWHILE_GAIN = 0.001
_MAX_ENLARGEMENT = 3


def tissue_share(rgb: Array, threshold: int) -> float:
    """The paper's test on a downsampled patch. A patch with pen ink on it scores nothing."""
    saturations = saturation(rgb)
    tissue = saturations > threshold
    if not tissue.any():
        return 0.0
    ink = pen_ink(rgb, saturations)
    inked = np.count_nonzero(ink) > MAX_INK * np.count_nonzero(tissue)
    return 0.0 if inked else np.count_nonzero(tissue & ~ink) / tissue.size


def choose_patches(overview: Overview, count: int, threads: int = 1) -> tuple[Integers, Floats]:
    """The row and column of the `count` richest patches, best first, and their tissue shares.

    The survey only ranks the candidates. They are then tested in rounds, until a round no longer
    improves the best.
    """
    settings, estimates = overview.settings, overview.shares()
    pixels = round(settings.patch_microns / TEST_MICRONS_PER_PIXEL)

    def score(cell: Integers) -> float:
        y, x = cell * overview.side
        try:
            rgb = overview.slide.read_scaled(x, y, (pixels, pixels), overview.side / pixels)
        except UnreadableRegion:
            overview.mark_damaged(overview.boxes(cell[None]))
            return 0.0
        return tissue_share(rgb, settings.saturation_threshold)

    possible = np.argwhere((estimates > settings.min_tissue / 4) & ~overview.damaged)
    candidates = richest_first(possible, estimates[tuple(possible.T)])
    tested, shares, best = possible[:0], np.empty(0), 0.0
    while rows := list(itertools.islice(candidates, max(2 * count, 64))):
        tested = np.vstack([tested, possible[rows]])
        shares = np.append(shares, list(ahead(score, possible[rows], threads)))
        top = np.sort(shares)[-count:]
        if len(top) == count and top[0] > settings.min_tissue:
            if min(top.mean() - best, 1 - top.mean()) < _WORTHWHILE_GAIN:
                break
            best = top.mean()
    passed = shares > settings.min_tissue
    tested, shares = tested[passed], shares[passed]
    chosen = list(itertools.islice(richest_first(tested, shares), count))
    return tested[chosen], shares[chosen]


def richest_first(cells: Integers, shares: Floats) -> Iterator[int]:
    """Order by whole percent of tissue. In a tie, take the patch farthest from those taken."""
    percents = np.round(shares, 2)
    taken: list[int] = []
    for percent in np.unique(percents)[::-1]:
        tied = np.flatnonzero(percents == percent)
        rows, columns = cells[tied].T
        gaps = np.full(len(tied), np.inf)
        for row, column in cells[taken[-1000:]]:
            np.minimum(gaps, (rows - row) ** 2 + (columns - column) ** 2, out=gaps)
        for _ in tied:
            farthest = gaps.argmax()
            taken.append(int(tied[farthest]))
            yield taken[-1]
            apart = (rows - rows[farthest]) ** 2 + (columns - columns[farthest]) ** 2
            np.minimum(gaps, apart, out=gaps)


class TextureEncoder:
    resize = crop = 128
    batch = 16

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
        self, overview: Overview, path: Path, *, digest: str, threads: int, **_: Any
    ) -> tuple[Integers, str]:
        """Return the patches used, and a few words on the result."""
        while True:
            cells, shares = choose_patches(overview, self.settings.patches_per_patient, threads)
            features = self._encode(overview, cells, threads)
            # Damage on the finest level shows only now, and others must take those places.
            if not overview.damaged[tuple(cells.T)].any():
                break
        layout = self.settings.model_dump(exclude={"encoder"})
        layout |= {"weights": digest, "resize": self.encoder.resize, "crop": self.encoder.crop}
        with replacing(path) as temporary, h5py.File(temporary, "w") as file:
            file.attrs["mmsub_format_version"] = FORMAT_VERSION
            file.attrs["mmsub_layout"] = json.dumps(layout, sort_keys=True)
            file.attrs["microns_per_pixel"] = overview.slide.microns_per_pixel
            file["features"], file["tissue"] = features, shares
            file["coords"] = overview.boxes(cells)[:, :2]
            file["coords"].attrs["patch_size_level0"] = round(overview.side)
        return cells, f"{len(cells)} patches"

    def _encode(self, overview: Overview, cells: Integers, threads: int) -> Floats:
        if not len(cells):
            raise overview.no_tissue()
        encoder, boxes = self.encoder, overview.boxes(cells)

        def read(row: int) -> Array:
            try:
                return overview.slide.read_patch(boxes[row], encoder.resize, encoder.crop)
            except UnreadableRegion:
                overview.mark_damaged(boxes[row, None])
                return np.zeros((encoder.crop, encoder.crop, 3), np.uint8)

        def read_batch(start: int) -> Array:
            return np.stack([read(row) for row in range(len(cells))[start : start + encoder.batch]])

        batches = ahead(read_batch, range(0, len(cells), encoder.batch), min(threads, 8))
        features = np.concatenate([encoder(batch) for batch in batches])
        if not np.isfinite(features).all():
            raise MmsubError("The encoder gave features that are not finite. Check its weights.")
        return features
