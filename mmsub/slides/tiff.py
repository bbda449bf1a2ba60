"""TIFFs through tifffile: which image is the scan, the scales that it states, and its pixels."""

import itertools
import math
import os
import re
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, RESUNIT

from mmsub._util.arrays import Array
from mmsub._util.errors import MmsubError

type Scales = dict[str, tuple[float, float]]

MAX_PIXELS_AT_ONCE = 170_000_000
MAX_PIXELS = 20_000_000_000
MAX_PAGES = 10_000
TOO_LARGE = "The image is too large to read without tiles. Export it as a tiled, pyramidal TIFF."
NOT_COLOUR = "The image is not 8-bit colour{}. Export the H&E scan as RGB."
_MICRONS_PER_TIFF_UNIT: dict[int, float] = {
    RESUNIT.INCH: 25_400,
    RESUNIT.CENTIMETER: 10_000,
    RESUNIT.MILLIMETER: 1000,
    RESUNIT.MICROMETER: 1,
}
_MICRONS_PER_UNIT = {
    **dict.fromkeys(("µm", "μm", "um", "\\u00b5m", "micron", "microns", "micrometer"), 1.0),
    **{"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6},
}
_BESIDE_THE_SCAN = re.compile("label|macro|thumbnail|overview|preview", re.IGNORECASE)
_AXES = {"T": "time points", "C": "channels"}
_CACHED_PIXELS = 16_000_000
# Aperio's tiles are RGB, and say so only in the TIFF's tags. This marker tells the decoder.
_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class MissingTile(Exception):
    """The file stores nothing for a tile."""


class TiffScan:
    """The scan in a TIFF, beside its label and previews. Any number of threads may read it.

    Attributes:
        sizes: Each level's width and height, from the finest.
        scales: The µm/px across and down, for each place in the file that states them.
        is_plain: Whether it is RGB in the first page, which is all that OpenSlide would look at.
    """

    def __init__(self, path: Path) -> None:
        # Another file that the OME-XML names is no part of this slide's record in the cache.
        self._tiff = tifffile.TiffFile(path, _multifile=False)
        self._pages: list[_Tiles | _Strips] = []
        self.notes: list[str] = []
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        tiff = self._tiff
        if not 0 < sum(1 for _ in itertools.islice(tiff.pages, MAX_PAGES)) < MAX_PAGES:
            raise ValueError(f"it holds no image, or over {MAX_PAGES:,}")
        scans = [s for s in tiff.series if not _BESIDE_THE_SCAN.search(s.name)] or tiff.series
        main = max(scans, key=_area)
        self.scales = _stated_scales(tiff, main)
        _check_one_scene(tiff, main, scans)
        _check_pixels(main)
        planes = [self._plane(main, z) for z in range(_stacked(main).get("Z", 1))]
        z = 0
        if len(planes) > 1:
            z = int(np.argmax([_detail(plane) for plane in planes]))
            self.notes.append(f"Of {len(planes)} focal planes, number {z + 1} is the sharpest.")
        reduced = [s for s in scans if s.keyframe.is_reduced or s is main]
        levels = {
            _size(level): level
            for series in reduced
            for level in series.levels
            if _is_level_of(main, level)
        }
        coarser = [self._plane(levels[size], z) for size in sorted(levels, reverse=True)]
        self._levels = [planes[z], *coarser]
        self.sizes = tuple(level[0].size for level in self._levels)
        self.profile: bytes | None = main.keyframe.iccprofile
        self.is_plain = len(main) == 1 and main.keyframe.offset == tiff.pages.first.offset
        self.is_jpeg = main.keyframe.compression == COMPRESSION.JPEG

    def read(
        self, level: int, corner: tuple[int, int], size: tuple[int, int], holes: bool
    ) -> Array:
        """RGB or RGBA of a box in the level's own pixels. It is white outside the image.

        A tile that is not stored is white too if `holes` is set, and else raises `MissingTile`.
        """
        return _read(self._levels[level], corner, size, holes)

    def close(self) -> None:
        for page in self._pages:
            page.close()
        self._tiff.close()

    def _plane(self, series: Any, z: int) -> list[_Tiles | _Strips]:
        """One page of RGB, or one for each colour."""
        stacked = _stacked(series)
        numbers: Any = np.arange(len(series)).reshape(tuple(stacked.values()))
        numbers = numbers.take(z, list(stacked).index("Z")) if "Z" in stacked else numbers
        pages = [series[int(number)] for number in np.ravel(numbers)]
        if None in pages:
            raise MmsubError("Part of the image lies in other files. Export it as one TIFF.")
        if len(pages) == 3:
            channels = _listed(_ome_pixels(self._tiff, series).get("Channel", []))
            names = [str(channel.get("Name")).lower()[:1] for channel in channels]
            pages = [pages[names.index(c)] for c in "rgb"] if sorted(names) == [*"bgr"] else pages
        self._pages += map(_Tiles if series.keyframe.is_tiled else _Strips, pages)
        return self._pages[-len(pages) :]


def _read(
    plane: list[_Tiles | _Strips], corner: tuple[int, int], size: tuple[int, int], holes: bool
) -> Array:
    (x, y), (width, height) = corner, size
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + width, plane[0].size[0]), min(y + height, plane[0].size[1])
    pixels = np.full((height, width, sum(page.samples for page in plane)), 255, np.uint8)
    if left < right and top < bottom:
        inside = pixels[top - y : bottom - y, left - x : right - x]
        for page, target in zip(plane, np.dsplit(inside, len(plane)), strict=True):
            page.fill(target, left, top, holes)
    return pixels


class _Tiles:
    """Decodes the tiles under a box, and keeps the latest, which neighbouring boxes share."""

    def __init__(self, page: Any) -> None:
        self._format = key = page.keyframe
        self.size, self.samples = (key.imagewidth, key.imagelength), key.samplesperpixel
        self._offsets, self._lengths = page.dataoffsets, page.databytecounts
        self._file, self._decode = page.parent.filehandle, key.decode
        self._planes = self.samples if key.planarconfig == PLANARCONFIG.SEPARATE else 1
        self._grid = -(-key.imagelength // key.tilelength), -(-key.imagewidth // key.tilewidth)
        if key.tilewidth * key.tilelength > MAX_PIXELS_AT_ONCE:
            raise MmsubError(TOO_LARGE)
        self._jpeg_start = None
        if key.compression == COMPRESSION.JPEG and self.samples == 3 and self._planes == 1:
            marker = _RGB_MARKER if key.photometric == PHOTOMETRIC.RGB else b""
            self._jpeg_start = b"\xff\xd8" + marker + (page.jpegtables or b"")[2:-2]
        kept = max(4 * self._planes, _CACHED_PIXELS // (key.tilewidth * key.tilelength))
        self._tile = lru_cache(kept)(self._decoded)

    def fill(self, target: Array, left: int, top: int, holes: bool) -> None:
        height, width = self._format.tilelength, self._format.tilewidth
        rows = range(top // height, (top + len(target) - 1) // height + 1)
        columns = range(left // width, (left + target.shape[1] - 1) // width + 1)
        for plane, row, column in itertools.product(range(self._planes), rows, columns):
            tile = self._tile((plane * self._grid[0] + row) * self._grid[1] + column)
            if tile is None:
                if holes:
                    continue
                raise MissingTile
            y, x = row * height - top, column * width - left
            part = tile[max(-y, 0) : len(target) - y, max(-x, 0) : target.shape[1] - x]
            window = target[max(y, 0) :, max(x, 0) :, plane:]
            window[tuple(map(slice, part.shape))] = part

    def close(self) -> None:
        self._tile.cache_clear()

    def _decoded(self, number: int) -> Array | None:
        offset, length = self._offsets[number], self._lengths[number]
        if not length:
            return None
        if offset + length > self._file.size:
            raise ValueError("the file is cut short")
        data = os.pread(self._file.fileno(), length, offset)
        if self._jpeg_start is None:
            return self._decode(data, number, jpegtables=self._format.jpegtables)[0][0]
        # tifffile's decoder would paint over a damaged tile. This one reports it.
        jpeg = self._jpeg_start + data[2:]
        height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
        if height > self._format.tilelength or width > self._format.tilewidth:
            raise ValueError("a tile is larger than the file says")
        return simplejpeg.decode_jpeg(jpeg, fastdct=False, fastupsample=False, strict=True)


class _Strips:
    """Decodes each strip once into a nameless temporary file, so that memory stays small."""

    def __init__(self, page: Any) -> None:
        key, handle = page.keyframe, page.parent.filehandle
        self.size, self.samples = (key.imagewidth, key.imagelength), key.samplesperpixel
        self._shape = (key.imagelength, key.imagewidth, self.samples)
        ends = np.add(page.dataoffsets, page.databytecounts)
        if not len(ends) or ends.max() > handle.size:
            raise ValueError("it ends before its image does")
        is_raw = key.is_final and (key.planarconfig == PLANARCONFIG.CONTIG or self.samples == 1)
        at_once = 0 if is_raw else key.imagewidth * key.rowsperstrip
        if at_once > MAX_PIXELS_AT_ONCE or math.prod(self.size) > MAX_PIXELS:
            raise MmsubError(TOO_LARGE)
        self._offset = page.dataoffsets[0] if is_raw else 0
        self._file = os.fdopen(os.dup(handle.fileno()), "rb") if is_raw else self._decoded(page)

    def close(self) -> None:
        self._file.close()

    def _decoded(self, page: Any) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.truncate(math.prod(self._shape))
        for strip, (plane, _, top, left, _), _ in page.segments(maxworkers=1, buffersize=1 << 24):
            if strip is None:
                raise ValueError("part of its image is missing")
            _, height, width, planes = strip.shape
            pixels = np.memmap(file, np.uint8, "r+", shape=self._shape)
            target = pixels[top : top + height, left : left + width, plane : plane + planes]
            target[:] = strip[0, : target.shape[0], : target.shape[1]]
        return file

    def fill(self, target: Array, left: int, top: int, holes: bool) -> None:
        # Mapped anew each time, so that the pages already read are let go.
        pixels = np.memmap(self._file, np.uint8, "r", self._offset, self._shape)
        target[:] = pixels[top : top + len(target), left : left + target.shape[1]]


def _size(series: Any) -> tuple[int, int]:
    return series.keyframe.imagewidth, series.keyframe.imagelength


def _stacked(series: Any) -> dict[str, int]:
    """The axes along which a series has several pages, such as Z, with their lengths."""
    leading = len(series.shape) - len(series.keyframe.shape)
    return dict(zip(series.axes[:leading], series.shape, strict=False))


def _area(series: Any) -> int:
    return math.prod(_size(series))


def _is_reduction_of(main: Any, other: Any) -> bool:
    """The same shape, but for rounding, and clearly smaller."""
    (width, height), (narrower, lower) = _size(main), _size(other)
    fits = abs(height * narrower - width * lower) <= 2 * max(width, height)
    return fits and narrower < 0.8 * width


def _is_level_of(main: Any, other: Any) -> bool:
    def layout(series: Any) -> tuple[Any, ...]:
        return series.dtype, series.keyframe.samplesperpixel, _stacked(series)

    is_alike = other.keyframe.is_tiled and layout(other) == layout(main)
    return is_alike and _is_reduction_of(main, other)


def _check_one_scene(tiff: Any, main: Any, scans: list[Any]) -> None:
    def is_scene(other: Any) -> bool:
        page = other.keyframe
        if page.is_reduced or page.is_mask or page.is_tiled != main.keyframe.is_tiled:
            return False
        own, mains = (list(_stated_scales(tiff, s).values())[:1] for s in (other, main))
        if own and mains and not np.allclose(own, mains, rtol=0.05):
            return False
        # Writers copy a scan's resolution to its levels and label. The OME-XML is to be trusted.
        return (tiff.is_ome and bool(own)) or (page.is_tiled and not _is_reduction_of(main, other))

    if scenes := sum(is_scene(other) for other in scans if other is not main):
        raise MmsubError(f"The file holds {scenes + 1} scenes. Export each as a file of its own.")


def _check_pixels(series: Any) -> None:
    page, stacked = series.keyframe, _stacked(series)
    # Red, green and blue may be stored as three grey channels, in one page or in three.
    channels = (
        page.photometric == PHOTOMETRIC.MINISBLACK
        and page.samplesperpixel * stacked.get("C", 1) == 3
    )
    if channels:
        stacked.pop("C", None)
    for axis, count in stacked.items():
        if axis != "Z" and count > 1:
            raise MmsubError(
                f"The file holds {count} {_AXES.get(axis, 'scenes or focal planes')} as separate "
                "images, not one H&E scan in RGB. Export the one that is wanted, as RGB."
            )
    if page.imagedepth > 1:
        raise MmsubError(f"The file holds {page.imagedepth} focal planes in one page. Export one.")
    if page.dtype != np.uint8 or page.bitspersample != 8:
        raise MmsubError(NOT_COLOUR.format(f": its samples have {page.bitspersample} bits"))
    if page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE) and not channels:
        raise MmsubError(NOT_COLOUR.format(": it is greyscale"))
    is_rgb = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR
        and page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
    )
    if not (channels or (is_rgb and page.samplesperpixel in (3, 4))):
        raise MmsubError(NOT_COLOUR.format(""))
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise MmsubError(
            f"The TIFF's compression, number {int(page.compression)}, cannot be decoded. Export it "
            "with JPEG tiles."
        )


def _detail(plane: list[_Tiles | _Strips]) -> float:
    """How sharp a focal plane is, at 64 places. Smoothing keeps the sensor's noise out of it."""
    side, total = 128, 0.0
    starts = (np.linspace(0, max(length - side, 0), 8).astype(int) for length in plane[0].size)
    for x, y in set(itertools.product(*starts)):
        green = _read(plane, (int(x), int(y)), (side, side), holes=True)[..., 1].astype(np.float32)
        total += float(cv2.Laplacian(cv2.GaussianBlur(green, (0, 0), 1), -1).var())
    return total


def _stated_scales(tiff: Any, series: Any) -> Scales:
    page, scales = series.keyframe, {}
    pixels = _ome_pixels(tiff, series)
    if "PhysicalSizeX" in pixels:
        across, down = (
            float(pixels.get(f"PhysicalSize{axis}", 0))
            * _MICRONS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        )
        scales["OME-XML"] = across, down or across
    if stated := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description):
        scales["Aperio description"] = (float(stated[1].replace(",", ".")),) * 2
    unit = _MICRONS_PER_TIFF_UNIT.get(page.resolutionunit)
    if tiff.is_imagej:
        unit = _MICRONS_PER_UNIT.get(str(tiff.imagej_metadata.get("unit")).lower(), unit)
    if unit and "XResolution" in page.tags and all(page.resolution):
        scales["TIFF resolution"] = unit / page.resolution[0], unit / page.resolution[1]
    return scales


def _ome_pixels(tiff: Any, series: Any) -> dict[str, Any]:
    """The OME-XML's `Pixels` element of a series, or of the series that it is a level of."""
    if series.kind != "ome":
        return {}
    images = _listed(tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"])
    fitting = [image["Pixels"] for image in images]
    fitting = [p for p in fitting if (p["SizeX"], p["SizeY"]) == _size(series)]
    return fitting[0] if fitting else images[0]["Pixels"]


def _listed(element: Any) -> list[Any]:
    return element if isinstance(element, list) else [element]
