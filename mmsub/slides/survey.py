"""One pass over a slide's low level: a rough tissue mask, and a picture of the whole."""

import itertools
import math
from pathlib import Path

import cv2
import numpy as np

from mmsub.errors import MmsubError
from mmsub.files import replacing
from mmsub.slides.reader import Slide, UnreadableRegion
from mmsub.slides.settings import SlideSettings
from mmsub.slides.threads import ahead
from mmsub.slides.tissue import has_grain, pen_ink, saturation
from mmsub.types import Array, Floats, Integers, Mask

MAX_DAMAGED_SHARE = 0.1
_MASK_MICRONS_PER_PIXEL = 8
_PICTURE_PIXELS = 1024
_PIXELS_PER_READ = 2048


class Survey:
    """A slide as a grid of patches, each `side` level-0 pixels and `cell` mask pixels wide.

    `picture` is RGB, and each of its pixels covers `picture_downsample` level-0 pixels.
    `damaged` marks the patches that could not be read.
    """

    def __init__(self, slide: Slide, settings: SlideSettings, threads: int = 1) -> None:
        self.slide, self.settings = slide, settings
        self.side = settings.patch_microns / slide.microns_per_pixel
        self.cell = round(settings.patch_microns / _MASK_MICRONS_PER_PIXEL)
        columns, rows = (math.ceil(length / self.side) for length in slide.size)
        self.damaged = np.zeros((rows, columns), bool)
        self.mask = np.zeros((rows * self.cell, columns * self.cell), bool)
        self._inked = self._faint = 0

        per_patch = min(_PICTURE_PIXELS / max(rows, columns), self.side)
        self.picture_downsample = self.side / per_patch
        self.picture = np.full(
            (round(rows * per_patch), round(columns * per_patch), 3), 255, np.uint8
        )
        self._read_cell = max(self.cell, round(per_patch))
        level = slide.level_for(self.side / self._read_cell)
        step = max(1, int(_PIXELS_PER_READ * slide.downsamples[level] / self.side))
        blocks = (
            (top, left, min(step, rows - top), min(step, columns - left))
            for top, left in itertools.product(range(0, rows, step), range(0, columns, step))
        )
        for inked, faint in ahead(lambda block: self._add_block(*block), blocks, threads):
            self._inked += inked
            self._faint += faint

    def shares(self) -> Floats:
        """The share of each patch that the mask covers, rows by columns."""
        rows, columns = self.damaged.shape
        by_row = self.mask.reshape(rows, self.cell, -1).sum(axis=1, dtype=np.uint8)
        return by_row.reshape(rows, columns, self.cell).sum(axis=2) / self.cell**2

    def area(self, top: int, left: int, rows: int = 1, columns: int = 1) -> Mask:
        """The part of the mask under a block of patches."""
        cell = self.cell
        return self.mask[top * cell : (top + rows) * cell, left * cell : (left + columns) * cell]

    def mark_damaged(self, row: int | slice, column: int | slice) -> None:
        self.damaged[row, column] = True
        if self.damaged.mean() > MAX_DAMAGED_SHARE and self.damaged.sum() > 36:
            raise MmsubError(
                f"Over {MAX_DAMAGED_SHARE:.0%} of the slide cannot be read: the file is cut short "
                "or damaged. Copy or scan it again."
            )

    def no_tissue(self) -> MmsubError:
        """The likeliest reason why no patch passed."""
        if self.damaged.any():
            return MmsubError("The file is damaged, and the rest shows no tissue. Copy it again.")
        if self._faint > max(self._inked, self.settings.min_tissue * self.cell**2):
            return MmsubError(
                f"The tissue is too pale to pass saturation_threshold "
                f"{self.settings.saturation_threshold}. Restain it, or lower that in the study."
            )
        found = "pen ink or blur but no tissue" if self._inked else "no tissue"
        return MmsubError(f"The slide shows {found}. Check the scan, or remove the file.")

    def notes(self) -> list[str]:
        notes = []
        if self.damaged.any():
            notes.append(f"{self.damaged.sum()} patches are damaged and were left out.")
        if self._faint > np.count_nonzero(self.mask):
            notes.append(
                "Most of the tissue is too pale for saturation_threshold and was left out."
            )
        return notes

    def save_thumbnail(self, path: Path, cells: Integers) -> None:
        """The picture, with the mask outlined in green and the patches `cells` in blue."""
        canvas = self.picture.copy()
        mask = cv2.resize(self.mask.view(np.uint8), canvas.shape[1::-1], interpolation=0)
        side = self.side / self.picture_downsample
        for row, column in cells:
            corners = np.round(np.array([(column, row), (column + 1, row + 1)]) * side).astype(int)
            cv2.rectangle(canvas, *corners.tolist(), (0, 70, 255))
        outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(canvas, outlines, -1, (0, 170, 0))
        with replacing(path) as temporary:
            temporary.write_bytes(cv2.imencode(".jpg", cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR))[1])

    def _add_block(self, top: int, left: int, rows: int, columns: int) -> tuple[int, int]:
        """Fill in one block of patches, and count its pixels of ink and of faint tissue."""
        rgb = self._read(top, left, rows, columns)
        scale = self.side / self.picture_downsample
        y0, y1, x0, x1 = (round(edge * scale) for edge in (top, top + rows, left, left + columns))
        if y1 > y0 and x1 > x0:
            self.picture[y0:y1, x0:x1] = _shrunk(rgb, x1 - x0, y1 - y0)
        rgb = _shrunk(rgb, columns * self.cell, rows * self.cell)
        saturations, threshold = saturation(rgb, median=3), self.settings.saturation_threshold
        ink = pen_ink(rgb, saturations)
        self.area(top, left, rows, columns)[:] = (saturations > threshold) & ~ink
        faint = (saturations <= threshold) & (saturations > threshold // 3) & ~ink
        return np.count_nonzero(ink), np.count_nonzero(faint & has_grain(rgb))

    def _read(self, top: int, left: int, rows: int, columns: int) -> Array:
        """A block's pixels. A damaged block is halved until the damage is found, and left white."""
        cell = self._read_cell
        try:
            return self.slide.read_scaled(
                left * self.side, top * self.side, (columns * cell, rows * cell), self.side / cell
            )
        except UnreadableRegion:
            if rows == columns == 1:
                self.mark_damaged(top, left)
                return np.full((cell, cell, 3), 255, np.uint8)
        if rows > columns:
            upper = self._read(top, left, rows // 2, columns)
            return np.vstack([upper, self._read(top + rows // 2, left, rows - rows // 2, columns)])
        first = self._read(top, left, rows, columns // 2)
        return np.hstack(
            [first, self._read(top, left + columns // 2, rows, columns - columns // 2)]
        )


def _shrunk(rgb: Array, width: int, height: int) -> Array:
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
