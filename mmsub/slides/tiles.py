"""Walking over a slide's tissue in overlapping tiles, and resuming inside a slide."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.lib.format import read_array, write_array

from mmsub._util.arrays import Array, Floats, Mask
from mmsub.slides.overview import Overview
from mmsub.slides.threads import ahead, logged
from mmsub.slides.tissue import TEST_MICRONS_PER_PIXEL, saturation

_CHUNK_PIXELS = 128


def resumed[Item](
    path: Path,
    items: Sequence[Item],
    work: Callable[[Sequence[Item]], Iterator[tuple[Array, Array]]],
    description: str,
) -> Iterator[tuple[Array, Array]]:
    """Two arrays for each item: those in the file `path`, then `work(the rest)`, appended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        done = whole = 0
        while done < len(items):
            try:
                result = read_array(file), read_array(file)
            except ValueError, EOFError:
                break
            done, whole = done + 1, file.tell()
            yield result
        file.seek(whole)
        file.truncate()
        for result in logged(work(items[done:]), f"{description}: tile", len(items), done):
            for array in result:
                write_array(file, array)
            file.flush()
            yield result


class Tiles:
    """The squares with tissue in which a detector or segmenter works. Lengths are in microns."""

    def __init__(self, overview: Overview, tool: Any) -> None:
        self.overview, self.scale = overview, tool.microns_per_pixel
        self.core, self.margin = tool.core * self.scale, tool.margin * self.scale
        self.pixels = tool.core + 2 * tool.margin
        self.mask_microns = overview.settings.patch_microns / overview.cell

    def run(
        self,
        work: Callable[[Floats, Array, Any], Array],
        checkpoint: Path,
        threads: int,
        network: Callable[[Floats, Array], Any] = lambda corner, rgb: None,
    ) -> Iterator[tuple[Floats, Array]]:
        """Each tile's corner with its `work(corner, pixels, network(corner, pixels))`.

        A network uses every core or a GPU, so it sees one tile at a time. Meanwhile, other threads
        read the tiles after that one, and finish those before it.
        """

        def finish(tile: tuple[Floats, Array, Any, Array]) -> tuple[Array, Array]:
            return work(*tile[:3]), tile[3]

        def work_on(corners: Sequence[Floats]) -> Iterator[tuple[Array, Array]]:
            read = zip(corners, ahead(self._read, corners, threads), strict=True)
            seen = ((corner, rgb, network(corner, rgb), damage) for corner, (rgb, damage) in read)
            return ahead(finish, seen, threads)

        starts = (np.arange(0, n * self.mask_microns, self.core) for n in self.overview.mask.shape)
        grid = (np.array([x, y]) for y, x in itertools.product(*starts))
        corners = [corner for corner in grid if self.under(corner).any()]
        # Results are matched to tiles by their order, so they hold only for this list of tiles.
        checkpoint /= hashlib.sha256(np.array(corners).tobytes()).hexdigest()[:16]
        results = resumed(checkpoint, corners, work_on, self.overview.slide.path.name)
        for corner, (result, damage) in zip(corners, results, strict=True):
            self.overview.mark_damaged(damage)
            yield corner, result

    def under(self, corner: Floats) -> Mask:
        (left, top), (right, bottom) = np.round(
            np.array([corner, corner + self.core]) / self.mask_microns
        ).astype(int)
        return self.overview.mask[top:bottom, left:right]

    def tissue_in(self, corner: Floats, rgb: Array) -> Mask:
        """The mask at the tile's scale, widened so as to cut no nucleus, and without ink."""
        microns = (np.arange(self.pixels) * self.scale - self.margin) + corner[:, None]
        last = np.array(self.overview.mask.shape[::-1])[:, None] - 1
        columns, rows = np.clip(microns // self.mask_microns, 0, last).astype(int)
        part = self.overview.mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        wider = cv2.dilate(part.astype(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
        tissue = wider.take(columns - columns[0], axis=1).take(rows - rows[0], axis=0)
        # The overview is too coarse to tell every stroke of ink from tissue.
        factor = self.scale / TEST_MICRONS_PER_PIXEL
        small = cv2.resize(rgb, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        small = self.overview.balanced(small)
        ink = self.overview.ink(small, saturation(small)).view(np.uint8)
        return tissue & (cv2.resize(ink, tissue.shape, interpolation=cv2.INTER_NEAREST) == 0)

    def _read(self, corner: Floats) -> tuple[Array, Array]:
        slide = self.overview.slide
        x, y = (corner - self.margin) / slide.microns_per_pixel
        downsample = self.scale / slide.microns_per_pixel
        return slide.read_around_damage(x, y, (self.pixels,) * 2, downsample, _CHUNK_PIXELS)
