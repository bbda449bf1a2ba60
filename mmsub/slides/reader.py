"""Reading a slide's pixels, at a known scale."""

import tempfile
import threading
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import openslide
import tifffile
from PIL import Image

from mmsub._util.arrays import Array
from mmsub._util.errors import MmsubError
from mmsub.slides.settings import COARSEST_SCALE, FINEST_SCALE

MAX_PIXELS_AT_ONCE = 170_000_000
MAX_PIXELS = 20_000_000_000
_MICRONS_PER_UNIT: dict[int, int] = {
    tifffile.RESUNIT.INCH: 25_400,
    tifffile.RESUNIT.CENTIMETER: 10_000,
}
_TOO_LARGE = "The image is too large to read without tiles. Export it as a tiled, pyramidal TIFF."
_NOT_COLOUR = "The image is not 8-bit colour. Export the H&E scan as RGB."
MAX_SIDE_MILLIMETRES = 110


def open_flat_image(path: Path) -> Any:
    """An object that is read as an `OpenSlide` is."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        return _StripTiff(path)
    try:
        image = Image.open(path, formats=("PNG", "JPEG"))
    except Image.DecompressionBombError:
        raise MmsubError(_TOO_LARGE) from None
    with image:
        if image.mode not in ("RGB", "RGBA", "P"):
            raise MmsubError(_NOT_COLOUR)
        return openslide.ImageSlide(image.convert("RGBA"))


class _StripTiff:
    """Decodes each strip once into a nameless temporary file, so that memory stays small."""

    level_downsamples = (1.0,)

    def __init__(self, path: Path) -> None:
        with tifffile.TiffFile(path) as tiff:
            if not tiff.pages:
                raise ValueError("it holds no image")
            page = tiff.pages.first
            _check(page)
            self.dimensions = (page.imagewidth, page.imagelength)
            unit = _MICRONS_PER_UNIT.get(page.resolutionunit)
            self.properties = {
                f"openslide.mpp-{axis}": unit / density
                for axis, density in zip("xy", page.resolution, strict=True)
                if unit and density and "XResolution" in page.tags
            }
            self._shape = (page.imagelength, page.imagewidth, page.samplesperpixel)
            self._offset = page.dataoffsets[0] if _is_raw(page) else 0
            self._file = path.open("rb") if _is_raw(page) else self._decoded(page)

    def _decoded(self, page: tifffile.TiffPage) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.truncate(page.size)
        for strip, (plane, _, top, left, _), _ in page.segments(maxworkers=1, buffersize=1 << 24):
            if strip is None:
                raise ValueError("part of its image is missing")
            _, height, width, planes = strip.shape
            pixels = np.memmap(file, np.uint8, "r+", shape=self._shape)
            target = pixels[top : top + height, left : left + width, plane : plane + planes]
            target[:] = strip[0, : target.shape[0], : target.shape[1]]
        return file

    def read_region(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Any:
        (x, y), (width, height) = corner, size
        # Mapped anew each time, so that the pages already read are let go.
        pixels = np.memmap(self._file, np.uint8, "r", self._offset, self._shape)
        part = pixels[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
        region = Image.new("RGBA", size)
        if part.size:
            region.paste(Image.fromarray(np.ascontiguousarray(part)), (max(-x, 0), max(-y, 0)))
        return region

    def close(self) -> None:
        self._file.close()


def _is_raw(page: tifffile.TiffPage) -> bool:
    return page.is_final and page.planarconfig == tifffile.PLANARCONFIG.CONTIG


def _check(page: tifffile.TiffPage) -> None:
    is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB or (
        page.photometric == tifffile.PHOTOMETRIC.YCBCR
        and page.compression == tifffile.COMPRESSION.JPEG
    )
    if not is_rgb or page.dtype != np.uint8 or page.samplesperpixel not in (3, 4):
        raise MmsubError(_NOT_COLOUR)
    ends = np.add(page.dataoffsets, page.databytecounts)
    if not len(ends) or ends.max() > page.parent.filehandle.size:
        raise ValueError("it ends before its image does")
    at_once = 0 if _is_raw(page) else page.imagewidth * page.rowsperstrip
    if at_once > MAX_PIXELS_AT_ONCE or page.imagewidth * page.imagelength > MAX_PIXELS:
        raise MmsubError(_TOO_LARGE)


# Slide work has threads of its own, and OpenCV's pool can hang for good beneath them.
cv2.setNumThreads(0)


class UnreadableRegion(MmsubError):
    """One part of the slide is damaged. The rest may still be read."""


class Slide:
    """An open slide, which any number of threads may read.

    `microns_per_pixel` overrides what the file says, and `fallback` is used where it says
    nothing believable.
    """

    def __init__(
        self, path: Path, microns_per_pixel: float | None = None, fallback: float | None = None
    ) -> None:
        self.path = path
        self._handles: dict[int, Any] = {}
        self._flat = None
        self.used_fallback = False
        try:
            if openslide.OpenSlide.detect_format(path) is None:
                self._flat = open_flat_image(path)
            handle = self._handle()
        except (openslide.OpenSlideError, OSError, ValueError, RuntimeError) as error:
            raise MmsubError(
                f"The file cannot be opened ({error}). It is cut short, damaged or in a format "
                "that OpenSlide does not read. Copy it again, or export it as a tiled TIFF."
            ) from None
        self.size: tuple[int, int] = handle.dimensions
        self.downsamples: tuple[float, ...] = handle.level_downsamples
        try:
            self.microns_per_pixel = microns_per_pixel or self._own_scale(fallback)
            self._check_size()
        except MmsubError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for handle in filter(None, [*self._handles.values(), self._flat]):
            handle.close()

    def require_scale(self, coarsest: float, purpose: str) -> None:
        if self.microns_per_pixel > coarsest:
            raise MmsubError(
                f"At {self.microns_per_pixel:.3g} µm/px the slide is too coarse for {purpose}, "
                f"which needs {coarsest:.2g} or finer. Use a scan at 20x or 40x."
            )

    def level_for(self, downsample: float) -> int:
        """The coarsest level with that much detail. Levels' sizes are rounded, hence the 2%."""
        return max(0, int(np.searchsorted(self.downsamples, downsample * 1.02, side="right")) - 1)

    def read(self, x: float, y: float, size: tuple[float, float], downsample: float) -> Array:
        """RGB of a level-0 box, from `level_for(downsample)`. What is transparent is white."""
        level = self.level_for(downsample)
        width, height = (max(1, round(side / self.downsamples[level])) for side in size)
        try:
            region = self._handle().read_region((round(x), round(y)), level, (width, height))
        except openslide.OpenSlideError as error:
            # After one error, a handle fails every later read.
            if broken := self._handles.pop(threading.get_ident(), None):
                broken.close()
            raise UnreadableRegion(f"Part of the slide is damaged ({error}).") from None
        rgba = np.asarray(region)
        rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
        alpha = cv2.extractChannel(rgba, 3)
        if alpha.min() == 255:
            return rgb
        return 255 - cv2.multiply(255 - rgb, cv2.merge([alpha] * 3), scale=1 / 255)

    def read_scaled(self, x: float, y: float, pixels: tuple[int, int], downsample: float) -> Array:
        """An image of `pixels`, width by height, each covering `downsample` level-0 pixels."""
        rgb = self.read(x, y, (pixels[0] * downsample, pixels[1] * downsample), downsample)
        if rgb.shape[1::-1] == pixels:
            return rgb
        method = cv2.INTER_AREA if rgb.shape[1] > pixels[0] else cv2.INTER_LINEAR
        return cv2.resize(rgb, pixels, interpolation=method)

    def read_around_damage(
        self, x: float, y: float, pixels: tuple[int, int], downsample: float, piece: int
    ) -> tuple[Array, Array]:
        """As `read_scaled`, and the level-0 boxes, `piece` pixels wide, that had to stay white."""
        try:
            return self.read_scaled(x, y, pixels, downsample), np.empty((0, 4))
        except UnreadableRegion:
            width, height = pixels
        if max(pixels) <= piece:
            box = (x, y, x + width * downsample, y + height * downsample)
            return np.full((height, width, 3), 255, np.uint8), np.array([box])
        half = piece * max(max(pixels) // (2 * piece), 1)
        halves = (
            [(x, y, (half, height)), (x + half * downsample, y, (width - half, height))]
            if width > height
            else [(x, y, (width, half)), (x, y + half * downsample, (width, height - half))]
        )
        images, boxes = zip(
            *(self.read_around_damage(*part, downsample, piece) for part in halves), strict=True
        )
        return np.concatenate(images, axis=int(width > height)), np.vstack(boxes)

    def read_patch(self, box: Array, resize: int, crop: int) -> Array:
        """A level-0 box as an encoder wants it: resized bilinearly, then cropped to its centre."""
        left, top, right, bottom = box
        rgb = self.read(left, top, (right - left, bottom - top), (right - left) / resize)
        resized = Image.fromarray(rgb).resize((resize, resize), Image.Resampling.BILINEAR)
        start = round((resize - crop) / 2)
        return np.asarray(resized)[start : start + crop, start : start + crop]

    def _handle(self) -> Any:
        """One for each thread, so that a damaged tile fails only the read that met it."""
        if self._flat is not None:
            return self._flat
        thread = threading.get_ident()
        if thread not in self._handles:
            self._handles[thread] = openslide.OpenSlide(self.path)
        return self._handles[thread]

    def _own_scale(self, fallback: float | None) -> float:
        properties = self._handle().properties
        across, down = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
        if FINEST_SCALE <= across <= COARSEST_SCALE and abs((down or across) / across - 1) < 0.05:
            return across
        if fallback:
            self.used_fallback = True
            return fallback
        cause = (
            f"The file gives {across:.4g} by {down:.4g} µm/px, which is not a scanner's scale."
            if across
            else "The file does not give its µm/px."
        )
        raise MmsubError(f"{cause} Set microns_per_pixel beside slides in the data file.")

    def _check_size(self) -> None:
        millimetres = max(self.size) * self.microns_per_pixel / 1000
        if millimetres > MAX_SIDE_MILLIMETRES:
            raise MmsubError(
                f"At {self.microns_per_pixel:.3g} µm/px the slide is {millimetres:.0f} mm long, "
                f"over the limit of {MAX_SIDE_MILLIMETRES}. Check microns_per_pixel."
            )
