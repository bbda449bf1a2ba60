"""Choosing a slide's most tissue-rich patches, and turning them into features."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import cv2
import h5py
import numpy as np

from mmsub._util.arrays import Array, Floats, Integers, Mask
from mmsub._util.errors import MmsubError
from mmsub._util.files import replacing
from mmsub._util.progress import log
from mmsub.slides.encoders import PATHOLOGY_ENCODERS, TEXTURE_ENCODER, Interpolation
from mmsub.slides.feature_files import FORMAT_VERSION, MAX_PATCHES
from mmsub.slides.overview import Overview
from mmsub.slides.reader import PatchShape, Slide, UnreadableRegion
from mmsub.slides.settings import PatchSettings
from mmsub.slides.threads import ahead, logged
from mmsub.slides.tissue import TEST_MICRONS_PER_PIXEL, eosin, haematoxylin, pen_ink, saturation

MAX_INK = 0.1
_WORTHWHILE_GAIN = 0.001
_MAX_ENLARGEMENT = 3
# Spreading takes time in the square of the patches. So many cover the tissue in any order.
_MOST_PATCHES_SPREAD = 10_000
_VALUES_PER_CHUNK = 1 << 16


def tissue_share(
    rgb: Array, threshold: int, find_ink: Callable[[Array, Array], Mask] = pen_ink
) -> float:
    """The paper's test on a downsampled patch. A patch with pen ink on it scores nothing."""
    saturations = saturation(rgb)
    tissue = saturations > threshold
    if not tissue.any():
        return 0.0
    ink = find_ink(rgb, saturations)
    inked = np.count_nonzero(ink) > MAX_INK * np.count_nonzero(tissue)
    return 0.0 if inked else np.count_nonzero(tissue & ~ink) / tissue.size


def choose_patches(overview: Overview, count: int, threads: int = 1) -> tuple[Integers, Floats]:
    """The row and column of the `count` richest patches, best first, and their tissue shares.

    The overview only ranks the candidates. They are then tested in rounds, until a round no longer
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
        return tissue_share(overview.balanced(rgb), settings.saturation_threshold, overview.ink)

    possible = np.argwhere((estimates > settings.min_tissue / 4) & ~overview.damaged)
    order = richest_first if count <= _MOST_PATCHES_SPREAD else _richest_first_shuffled
    candidates = order(possible, estimates[tuple(possible.T)])
    tested, shares, best = possible[:0], np.empty(0), 0.0
    while rows := list(itertools.islice(candidates, max(2 * count, 64))):
        tested = np.vstack([tested, possible[rows]])
        # In the slide's own order, neighbours share their decoded tiles.
        by_place = sorted(rows)
        scores = dict(zip(by_place, ahead(score, possible[by_place], threads), strict=True))
        shares = np.append(shares, [scores[row] for row in rows])
        top = np.sort(shares)[-count:]
        if len(top) == count and top[0] > settings.min_tissue:
            if min(top.mean() - best, 1 - top.mean()) < _WORTHWHILE_GAIN:
                break
            best = top.mean()
    passed = shares > settings.min_tissue
    tested, shares = tested[passed], shares[passed]
    chosen = list(itertools.islice(order(tested, shares), count))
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


def _richest_first_shuffled(cells: Integers, shares: Floats) -> Iterator[int]:
    ties = np.random.default_rng(0).permutation(len(cells))
    return iter(np.lexsort((ties, -np.round(shares, 2))).tolist())


class TextureEncoder:
    resize = crop = 128
    interpolation: Interpolation = "bilinear"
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


class Encoder(PatchShape, Protocol):
    batch: int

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
        wanted = self.settings.patches_per_patient
        count = MAX_PATCHES if wanted == "all" else wanted
        layout = self.settings.recorded() | self.settings.encoder_recipe()
        layout |= {"weights": digest, "resize": self.encoder.resize, "crop": self.encoder.crop}
        # The hash of the weights stands for the encoder, whose name may be a path.
        del layout["encoder"]
        with replacing(path) as temporary:
            while True:
                cells, shares = choose_patches(overview, count, threads)
                if not len(cells):
                    raise overview.no_tissue()
                with h5py.File(temporary, "w") as file:
                    whole = self._encode(overview, cells, file, threads)
                    file.attrs["mmsub_format_version"] = FORMAT_VERSION
                    file.attrs["mmsub_layout"] = json.dumps(layout, sort_keys=True)
                    file.attrs["microns_per_pixel"] = overview.slide.microns_per_pixel
                    file["tissue"] = shares[whole]
                    file["coords"] = overview.boxes(cells[whole])[:, :2]
                    file["coords"].attrs["patch_size_level0"] = round(overview.side)
                # Damage on the finest level shows only now, and others may take those places.
                if whole.all() or (whole.any() and len(cells) < count):
                    return cells[whole], f"{whole.sum()} patches"

    def _encode(self, overview: Overview, cells: Integers, file: h5py.File, threads: int) -> Mask:
        """Write `features` a batch at a time, and return which patches could be read."""
        encoder, boxes = self.encoder, overview.boxes(cells)
        whole = np.ones(len(cells), bool)

        def read_batch(start: int) -> list[Array]:
            patches = []
            for row in range(len(cells))[start : start + encoder.batch]:
                try:
                    patches.append(overview.slide.read_patch(boxes[row], encoder))
                except UnreadableRegion:
                    whole[row] = False
                    overview.mark_damaged(boxes[row, None])
            return patches

        starts = range(0, len(cells), encoder.batch)
        batches = filter(None, ahead(read_batch, starts, threads))
        table = None
        for batch in logged(batches, f"{overview.slide.path.name}: batch", len(starts)):
            features = encoder(np.stack(batch))
            if not np.isfinite(features).all():
                raise MmsubError(
                    "The encoder gave features that are not finite. Check its weights."
                )
            if table is None:
                table = self._new_table(file, len(cells), features.shape[1])
            table.resize(len(table) + len(features), axis=0)
            table[-len(features) :] = features
        return whole

    def _new_table(self, file: h5py.File, patches: int, width: int) -> h5py.Dataset:
        named = PATHOLOGY_ENCODERS.get(self.settings.encoder)
        if named and width != named.width and not self.settings.encoder_pooling:
            log.warning(
                "These weights give %d features, and the published %s gives %d. Check them.",
                *(width, self.settings.encoder, named.width),
            )
        chunks = (min(patches, max(_VALUES_PER_CHUNK // width, 1)), width)
        return file.create_dataset(
            "features", (0, width), np.float32, maxshape=(None, width), chunks=chunks
        )
