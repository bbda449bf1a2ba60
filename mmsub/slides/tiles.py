"""Walking over a slide's tissue in overlapping tiles."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmsub.slides.checkpoint import resumed
from mmsub.slides.survey import Survey
from mmsub.slides.threads import ahead
from mmsub.slides.tissue import TEST_MICRONS_PER_PIXEL, pen_ink, saturation
from mmsub.types import Array, Floats, Mask

_PIECE_PIXELS = 128


class Tiles:
    """The squares with tissue in which a detector or segmenter works. Lengths are in microns."""

    def __init__(self, survey: Survey, tool: Any) -> None:
        self.survey, self.scale = survey, tool.microns_per_pixel
        self.core, self.margin = tool.core * self.scale, tool.margin * self.scale
        self.pixels = tool.core + 2 * tool.margin
        self.mask_microns = survey.settings.patch_microns / survey.cell

    def run(
        self,
        work: Callable[[Floats, Array], Array],
        checkpoint: Path,
        threads: int,
        in_parallel: bool,
    ) -> Iterator[tuple[Floats, Array]]:
        """Each tile's corner with its `work(corner, pixels)`."""

        def finish(corner: Floats, read: tuple[Array, Array]) -> tuple[Array, Array]:
            rgb, damage = read
            return work(corner, rgb), damage

        def work_on(corners: Sequence[Floats]) -> Iterator[tuple[Array, Array]]:
            if in_parallel:
                return ahead(lambda corner: finish(corner, self._read(corner)), corners, threads)
            return map(finish, corners, ahead(self._read, corners, min(threads, 4)))

        starts = (np.arange(0, n * self.mask_microns, self.core) for n in self.survey.mask.shape)
        grid = (np.array([x, y]) for y, x in itertools.product(*starts))
        corners = [corner for corner in grid if self.under(corner).any()]
        # Results are matched to tiles by their order, so they hold only for this list of tiles.
        checkpoint /= hashlib.sha256(np.array(corners).tobytes()).hexdigest()[:16]
        results = resumed(checkpoint, corners, work_on, self.survey.slide.path.name)
        for corner, (result, damage) in zip(corners, results, strict=True):
            self.survey.mark_damaged(damage)
            yield corner, result

    def under(self, corner: Floats) -> Mask:
        (left, top), (right, bottom) = np.round(
            np.array([corner, corner + self.core]) / self.mask_microns
        ).astype(int)
        return self.survey.mask[top:bottom, left:right]

    def tissue_in(self, corner: Floats, rgb: Array) -> Mask:
        """The mask at the tile's scale, widened so as to cut no nucleus, and without ink."""
        microns = (np.arange(self.pixels) * self.scale - self.margin) + corner[:, None]
        last = np.array(self.survey.mask.shape[::-1])[:, None] - 1
        columns, rows = np.clip(microns // self.mask_microns, 0, last).astype(int)
        part = self.survey.mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        wider = cv2.dilate(part.astype(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
        tissue = wider.take(columns - columns[0], axis=1).take(rows - rows[0], axis=0)
        # The survey is too coarse to tell every stroke of ink from tissue.
        factor = self.scale / TEST_MICRONS_PER_PIXEL
        small = cv2.resize(rgb, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        ink = pen_ink(small, saturation(small)).view(np.uint8)
        return tissue & (cv2.resize(ink, tissue.shape, interpolation=cv2.INTER_NEAREST) == 0)

    def _read(self, corner: Floats) -> tuple[Array, Array]:
        slide = self.survey.slide
        x, y = (corner - self.margin) / slide.microns_per_pixel
        downsample = self.scale / slide.microns_per_pixel
        return slide.read_around_damage(x, y, (self.pixels,) * 2, downsample, _PIECE_PIXELS)
