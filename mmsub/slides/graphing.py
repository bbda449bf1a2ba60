"""From a slide to its graph: tissue, then nuclei, tile by tile."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmsub._util.arrays import Array, Floats, Integers, Mask
from mmsub._util.errors import MmsubError
from mmsub.slides.graph_building import graph_from_nuclei
from mmsub.slides.nuclei import NUCLEUS_COLUMNS, Detector, WatershedDetector
from mmsub.slides.overview import Overview
from mmsub.slides.reader import Slide
from mmsub.slides.settings import GraphSettings
from mmsub.slides.tiles import Tiles

COARSEST_MICRONS_PER_PIXEL = 1.1
# Specks of ink and dust pass for a few nuclei.
_FEWEST_NUCLEI = 10


class Graphing:
    """Holds the networks, and turns one slide after another into a graph file."""

    def __init__(self, settings: GraphSettings, weights: Path | None, device: str) -> None:
        self.settings = settings
        self.detector: Detector = WatershedDetector()
        self.segmenter = None
        if settings.detector == "hovernet":
            from mmsub.slides.tiatoolbox_models import HoVerNetDetector

            self.detector = HoVerNetDetector(weights, device)
        if settings.tissue == "bcss":
            from mmsub.slides.tiatoolbox_models import BcssSegmenter

            self.segmenter = BcssSegmenter(weights, device)

    def matches_first_preparation(self) -> bool:
        return True

    def check(self, slide: Slide) -> None:
        slide.require_scale(COARSEST_MICRONS_PER_PIXEL, "finding nuclei")

    def write(
        self, overview: Overview, path: Path, *, digest: str, threads: int, scratch: Path
    ) -> tuple[Integers, str]:
        """Return the patches used, and a few words on the result."""
        if self.segmenter is not None:
            self._segment_tissue(overview, scratch / "tissue", threads)
        if not overview.has_tissue():
            raise overview.no_tissue()
        nuclei = self._find_nuclei(overview, scratch / "nuclei", threads)
        accepted = (overview.shares() > self.settings.min_tissue) & ~overview.damaged
        nuclei = nuclei[_at(accepted, nuclei, self.settings.patch_microns)]
        if len(nuclei) < _FEWEST_NUCLEI:
            if overview.damaged.any():
                raise overview.no_tissue()
            raise MmsubError(
                "The slide shows no nuclei or very few, perhaps only pen ink. Check its stain, "
                "focus and µm/px."
            )
        graph = graph_from_nuclei(dict(zip(NUCLEUS_COLUMNS, nuclei.T, strict=True)), self.settings)
        layout = graph.layout | self.settings.recorded_version() | {"weights": digest}
        scale = overview.slide.microns_per_pixel
        replace(graph, microns_per_pixel=scale, layout=layout).save(path)
        cells = np.round(graph.patch_boxes[:, 1::-1] / self.settings.patch_microns).astype(int)
        edges = graph.edges.shape[1] // 2
        return cells, f"{len(nuclei)} nuclei, {len(graph)} nodes, {edges} edges"

    def _segment_tissue(self, overview: Overview, checkpoint: Path, threads: int) -> None:
        """Replace the overview's mask. Bare glass and ink are not shown to the network."""
        segmenter: Any = self.segmenter
        tiles = Tiles(overview, segmenter)

        def classify(corner: Floats, rgb: Array) -> Floats:
            return segmenter.probabilities(rgb)

        def segment(corner: Floats, rgb: Array, probabilities: Floats) -> Array:
            tissue = segmenter.tissue(probabilities).astype(np.float32)
            side = math.ceil(tiles.core / tiles.mask_microns)
            rows, columns = tiles.under(corner).shape
            shrunk = cv2.resize(tissue, (side, side), interpolation=cv2.INTER_AREA)
            return shrunk[:rows, :columns] > 0.5

        for corner, tissue in tiles.run(segment, checkpoint, threads, classify):
            tiles.under(corner)[:] = tissue

    def _find_nuclei(self, overview: Overview, checkpoint: Path, threads: int) -> Floats:
        tiles = Tiles(overview, self.detector)

        def maps(corner: Floats, rgb: Array) -> Array:
            return self.detector.maps(rgb, tiles.tissue_in(corner, rgb))

        def detect(corner: Floats, rgb: Array, found: Array) -> Array:
            nuclei = self.detector.nuclei(found, rgb)
            nuclei[:, :2] -= tiles.margin
            nuclei = nuclei[((nuclei[:, :2] >= 0) & (nuclei[:, :2] < tiles.core)).all(axis=1)]
            nuclei[:, :2] += corner
            return nuclei[_at(overview.mask, nuclei, tiles.mask_microns)]

        found = [nuclei for _, nuclei in tiles.run(detect, checkpoint, threads, maps)]
        return np.concatenate([np.empty((0, len(NUCLEUS_COLUMNS)), np.float32), *found])


def _at(grid: Mask, nuclei: Floats, microns: float) -> Mask:
    """The value of `grid`, whose squares are `microns` wide, under each nucleus."""
    columns, rows = (nuclei[:, :2] // microns).astype(np.int32).T
    return grid[np.minimum(rows, len(grid) - 1), np.minimum(columns, grid.shape[1] - 1)]
