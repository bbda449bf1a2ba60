"""One pass over a slide's low level: a rough tissue mask, and a picture of the whole."""

import itertools
import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmsub._util.arrays import Array, Floats, Integers, Mask
from mmsub._util.errors import MmsubError
from mmsub._util.files import replacing
from mmsub.slides.reader import Slide
from mmsub.slides.settings import SlideSettings
from mmsub.slides.threads import ahead
from mmsub.slides.tissue import has_grain, pen_ink, saturation, tinted_glass

MAX_DAMAGED_SHARE = 0.1
# In patches. On a tiny slide that is more than the share above.
_DAMAGE_OF_ONE_TILE = 16
_MASK_MICRONS_PER_PIXEL = 8
_GLASS_MICRONS = 4
# How far JPEG moves the channels of a grey picture apart.
_GREY_LEVELS = 2
_FEW_PATCHES = 200
_PICTURE_PIXELS = 1024
_PIXELS_PER_READ = 2048


class Overview:
    """A slide as a grid of patches, each `side` level-0 pixels and `cell` mask pixels wide.

    `picture` is RGB, and each of its pixels covers `picture_downsample` level-0 pixels.
    `damaged` marks the patches that could not be read. `glass` is the colour of tinted glass.
    """

    def __init__(self, slide: Slide, settings: SlideSettings, threads: int = 1) -> None:
        self.slide, self.settings = slide, settings
        self.side = settings.patch_microns / slide.microns_per_pixel
        self.cell = round(settings.patch_microns / _MASK_MICRONS_PER_PIXEL)
        columns, rows = (math.ceil(length / self.side) for length in slide.size)
        self.damaged = np.zeros((rows, columns), bool)
        self.mask = np.zeros((rows * self.cell, columns * self.cell), bool)
        self.glass: Array | None = None
        self._threads, self._looks_for_ink = threads, True

        per_patch = min(_PICTURE_PIXELS / max(rows, columns), self.side)
        self.picture_downsample = self.side / per_patch
        self.picture = np.full(
            (round(rows * per_patch), round(columns * per_patch), 3), 255, np.uint8
        )
        self._read_cell = max(self.cell, round(per_patch))
        self._find_tissue()
        self.glass = self.find_glass()
        if self.glass is not None:
            self._find_tissue()

    def find_glass(self) -> Array | None:
        # A sensor's noise would pass for the grain of tissue, so it is averaged away.
        factor = min(self.picture_downsample * self.slide.microns_per_pixel / _GLASS_MICRONS, 1)
        height, width = (math.ceil(length * factor) for length in self.picture.shape[:2])
        small = _shrunk(self.picture, width, height)
        return tinted_glass(small, self.settings.saturation_threshold)

    def balanced(self, rgb: Array) -> Array:
        """As it would look under clear glass. Only the tests see this, and no encoder."""
        return rgb if self.glass is None else cv2.transform(rgb, np.diag(255 / self.glass))

    def ink(self, rgb: Array, saturations: Array) -> Mask:
        return pen_ink(rgb, saturations) if self._looks_for_ink else np.zeros(rgb.shape[:2], bool)

    def take_ink_for_tissue(self) -> None:
        """For a slide that its owner vouches for: blur and blue stains look like ink."""
        self._looks_for_ink = False
        self._find_tissue()

    def has_tissue(self) -> bool:
        least = self.settings.min_tissue
        # Counting is quicker, and settles it for all but the emptiest slides.
        is_full = np.count_nonzero(self.mask) > least * self.mask.size
        return bool(is_full or self.shares().max() > least)

    def shares(self) -> Floats:
        """The share of each patch that the mask covers, rows by columns."""
        rows, columns = self.damaged.shape
        by_row = self.mask.reshape(rows, self.cell, -1).sum(axis=1, dtype=np.uint8)
        return by_row.reshape(rows, columns, self.cell).sum(axis=2) / self.cell**2

    def area(self, top: int, left: int, rows: int = 1, columns: int = 1) -> Mask:
        """The part of the mask under a block of patches."""
        cell = self.cell
        return self.mask[top * cell : (top + rows) * cell, left * cell : (left + columns) * cell]

    def boxes(self, cells: Integers) -> Integers:
        """Left, top, right and bottom in level-0 pixels, for patches given by row and column."""
        corners = np.round(cells[:, ::-1] * self.side).astype(np.int64)
        return np.hstack([corners, corners + round(self.side)])

    def mark_damaged(self, boxes: Array) -> None:
        if not len(boxes):
            return
        # Drawn in a little, so that rounding does not spread the damage to the next patch.
        inner = np.maximum((boxes + np.array([1, 1, -2, -2])) // self.side, 0).astype(int)
        for left, top, right, bottom in inner:
            self.damaged[top : bottom + 1, left : right + 1] = True
        if self.damaged.sum() > max(MAX_DAMAGED_SHARE * self.damaged.size, _DAMAGE_OF_ONE_TILE):
            raise MmsubError(
                f"Over {MAX_DAMAGED_SHARE:.0%} of the slide cannot be read: the file is cut short "
                "or damaged. Copy or scan it again."
            )

    def no_tissue(self) -> MmsubError:
        """The likeliest reason why no patch passed."""
        if self.damaged.any():
            return MmsubError("The file is damaged, and the rest shows no tissue. Copy it again.")
        colourless = np.ptp(self.picture, axis=2).max() <= _GREY_LEVELS
        if colourless and has_grain(self.picture).mean() > self.settings.min_tissue:
            return MmsubError("The slide is greyscale, not H&E in colour. Export it as RGB.")
        if self._faint > max(self._inked, self.settings.min_tissue * self.cell**2):
            return MmsubError(
                f"The tissue is too pale to pass saturation_threshold "
                f"{self.settings.saturation_threshold}. Restain it, or lower that in the study."
            )
        found = "pen ink or blur but no tissue" if self._inked else "no tissue"
        found += "" if self.glass is None else " under its tinted glass"
        return MmsubError(f"The slide shows {found}. Check the scan, or remove the file.")

    def notes(self) -> list[str]:
        notes = list(self.slide.notes)
        if self.glass is not None:
            notes.append("The glass is tinted, and that was allowed for in finding the tissue.")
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
        for box in np.round(self.boxes(cells) / self.picture_downsample).astype(int).tolist():
            # Thick enough to show on the page of thumbnails, unless that would hide the tissue.
            width = 1 + max(canvas.shape) // 250 * (len(cells) <= _FEW_PATCHES)
            cv2.rectangle(canvas, box[:2], box[2:], (0, 70, 255), width)
        outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(canvas, outlines, -1, (0, 170, 0), 1 + max(canvas.shape) // 400)
        with replacing(path) as temporary:
            Image.fromarray(canvas).save(temporary, quality=90)

    def _find_tissue(self) -> None:
        (rows, columns), slide = self.damaged.shape, self.slide
        level = slide.level_for(self.side / self._read_cell)
        step = max(1, int(_PIXELS_PER_READ * slide.downsamples[level] / self.side))
        blocks = (
            (top, left, min(step, rows - top), min(step, columns - left))
            for top, left in itertools.product(range(0, rows, step), range(0, columns, step))
        )
        counts = list(ahead(lambda block: self._add_block(*block), blocks, self._threads))
        self._inked, self._faint = np.sum(counts, axis=0)

    def _add_block(self, top: int, left: int, rows: int, columns: int) -> tuple[int, int]:
        """Fill in one block of patches, and count its pixels of ink and of faint tissue."""
        cell = self._read_cell
        rgb, damage = self.slide.read_around_damage(
            left * self.side, top * self.side, (columns * cell, rows * cell), self.side / cell, cell
        )
        self.mark_damaged(damage)
        scale = self.side / self.picture_downsample
        y0, y1, x0, x1 = (round(edge * scale) for edge in (top, top + rows, left, left + columns))
        if y1 > y0 and x1 > x0:
            self.picture[y0:y1, x0:x1] = _shrunk(rgb, x1 - x0, y1 - y0)
        rgb = self.balanced(_shrunk(rgb, columns * self.cell, rows * self.cell))
        saturations, threshold = saturation(rgb, median=3), self.settings.saturation_threshold
        ink = self.ink(rgb, saturations)
        self.area(top, left, rows, columns)[:] = (saturations > threshold) & ~ink
        faint = (saturations <= threshold) & (saturations > threshold // 3) & ~ink
        return int(ink.sum()), int((faint & has_grain(rgb)).sum())


def _shrunk(rgb: Array, width: int, height: int) -> Array:
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
