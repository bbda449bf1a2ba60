"""Images without tiles, which OpenSlide does not read: TIFF in strips, PNG and JPEG."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import tifffile
from PIL import Image

from mmsub.errors import MmsubError

MAX_PIXELS_AT_ONCE = 170_000_000
MAX_PIXELS = 20_000_000_000
_MICRONS_PER_UNIT: dict[int, int] = {
    tifffile.RESUNIT.INCH: 25_400,
    tifffile.RESUNIT.CENTIMETER: 10_000,
}
_TOO_LARGE = "The image is too large to read without tiles. Export it as a tiled, pyramidal TIFF."
_NOT_COLOUR = "The image is not 8-bit colour. Export the H&E scan as RGB."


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
