"""Reading a slide's pixels, at a known scale and in sRGB, whatever its format."""

import io
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, Self

import cv2
import numpy as np
import openslide
from PIL import Image, ImageCms

from mmsub._util.arrays import Array
from mmsub._util.errors import MmsubError
from mmsub.slides.encoders import Interpolation
from mmsub.slides.finding import CLOSED_FORMATS, PICTURES
from mmsub.slides.settings import COARSEST_SCALE, FINEST_SCALE
from mmsub.slides.tiff import NOT_COLOUR, TOO_LARGE, MissingTile, Scales, TiffScan

MAX_SIDE_MILLIMETRES = 110
# Slide work has threads of its own, and OpenCV's pool can hang for good beneath them.
cv2.setNumThreads(0)

# What decoders raise on bad bytes.
_BAD_FILE = (openslide.OpenSlideError, ValueError, RuntimeError, LookupError, TypeError)
_SCALES_AGREE = 0.05
_MICRONS_PER_INCH = 25_400


class UnreadableRegion(MmsubError):
    """One part of the slide is damaged. The rest may still be read."""


class PatchShape(Protocol):
    """How an encoder wants a patch: resized to `resize` pixels, then cropped to `crop`."""

    resize: int
    crop: int
    interpolation: Interpolation


def resized_by_pillow(rgb: Array, shape: PatchShape) -> Array:
    method = Image.Resampling[shape.interpolation.upper()]
    return np.asarray(Image.fromarray(rgb).resize((shape.resize, shape.resize), method))


class Slide:
    """An open slide, which any number of threads may read.

    OpenSlide reads the vendors' formats, and tifffile other TIFFs. Where both can give the very
    same pixels, the tiles are decoded directly, which is several times quicker.

    Args:
        microns_per_pixel: Overrides what the file says.
        fallback: The µm/px to use where the file says nothing believable.
        use_profile: Whether colours are converted from the file's ICC profile to sRGB.

    Attributes:
        origin: Where the scanned area begins, in level-0 pixels. QuPath counts from there.
        is_plain: Whether preparation 1 read the same image, in the same colours.
    """

    def __init__(
        self,
        path: Path,
        microns_per_pixel: float | None = None,
        fallback: float | None = None,
        use_profile: bool = True,
    ) -> None:
        self.path = path
        self._handles: dict[int, Any] = {}
        self._picture: openslide.ImageSlide | None = None
        self._tiff: TiffScan | None = None
        self._has_handles = self.used_fallback = False
        self.origin, self.is_plain = (0, 0), True
        self.notes: list[str] = []
        try:
            scales, profile = self._open()
            self._to_srgb = _srgb_transform(profile) if use_profile and profile else None
            self.is_plain &= self._to_srgb is None
            self.microns_per_pixel = microns_per_pixel or self._own_scale(scales, fallback)
            self._check_size()
        except (MmsubError, OSError, *_BAD_FILE) as error:
            self.close()
            raise (error if isinstance(error, MmsubError) else _cannot_open(path, error)) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for handle in filter(None, [*self._handles.values(), self._picture, self._tiff]):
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
        """RGB of a level-0 box as it is stored in `level_for(downsample)`. Transparent is white."""
        level, corner = self.level_for(downsample), (round(x), round(y))
        width, height = (max(1, round(side / self.downsamples[level])) for side in size)
        try:
            pixels = self._region(corner, level, (width, height))
        except _BAD_FILE as error:
            # After one error, a handle fails every later read.
            if broken := self._handles.pop(threading.get_ident(), None):
                broken.close()
            if _is_unsupported(error):
                raise _cannot_open(self.path, error) from None
            raise UnreadableRegion(f"Part of the slide is damaged ({error}).") from None
        if pixels.shape[2] == 3:
            return pixels
        rgb, alpha = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), cv2.extractChannel(pixels, 3)
        if alpha.min() == 255:
            return rgb
        return 255 - cv2.multiply(255 - rgb, cv2.merge([alpha] * 3), scale=1 / 255)

    def read_scaled(self, x: float, y: float, pixels: tuple[int, int], downsample: float) -> Array:
        """An image of `pixels`, width by height, each covering `downsample` level-0 pixels."""
        rgb = self.read(x, y, (pixels[0] * downsample, pixels[1] * downsample), downsample)
        if rgb.shape[1::-1] != pixels:
            method = cv2.INTER_AREA if rgb.shape[1] > pixels[0] else cv2.INTER_LINEAR
            rgb = cv2.resize(rgb, pixels, interpolation=method)
        return self._in_srgb(rgb)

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

    def read_patch(
        self,
        box: Array,
        shape: PatchShape,
        resized: Callable[[Array, PatchShape], Array] = resized_by_pillow,
    ) -> Array:
        """A level-0 box as an encoder wants it."""
        (left, top, right, bottom), resize, crop = box, shape.resize, shape.crop
        rgb = self.read(left, top, (right - left, bottom - top), (right - left) / resize)
        if rgb.shape[:2] != (resize, resize):
            rgb = resized(rgb, shape)
        start = round((resize - crop) / 2)
        return self._in_srgb(rgb[start : start + crop, start : start + crop])

    def _open(self) -> tuple[Scales, bytes | None]:
        """Choose the reader. Return the scales that the file states, and its colour profile."""
        suffix = self.path.suffix.lower()
        if suffix in CLOSED_FORMATS:
            raise MmsubError(
                f"The file is {CLOSED_FORMATS[suffix]}, which OpenSlide does not read. Export it "
                "as SVS, DICOM or a tiled TIFF."
            )
        vendor = openslide.OpenSlide.detect_format(self.path)
        if vendor is None and suffix in PICTURES:
            return self._open_picture()
        if vendor is None and (suffix in (".dcm", ".czi", ".mrxs", ".vms", ".vmu", ".svslide")):
            raise ValueError("OpenSlide does not know it, or files that belong to it are missing")
        if vendor not in (None, "generic-tiff"):
            return self._open_vendors(vendor)
        self._tiff = tiff = TiffScan(self.path)
        self.size, self.is_plain, self.notes = tiff.sizes[0], tiff.is_plain, tiff.notes
        self.downsamples = tuple(float(np.divide(self.size, size).mean()) for size in tiff.sizes)
        if vendor and tiff.is_plain:
            try:
                self._has_handles = self._handle().level_dimensions == tiff.sizes
            except openslide.OpenSlideError:
                self._has_handles = False
        return tiff.scales, tiff.profile

    def _open_vendors(self, vendor: str) -> tuple[Scales, bytes | None]:
        handle, self._has_handles = self._handle(), True
        properties = handle.properties
        scales: Scales = {}
        self.size, self.downsamples = handle.dimensions, handle.level_downsamples
        left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.origin = left, top
        if (planes := float(properties.get("dicom.TotalPixelMatrixFocalPlanes", 1))) > 1:
            raise MmsubError(f"The file holds {planes:g} focal planes. Export the sharpest.")
        if "openslide.mpp-x" in properties:
            across = float(properties["openslide.mpp-x"])
            scales[f"{vendor} metadata"] = across, float(properties.get("openslide.mpp-y", across))
        if vendor == "aperio":
            try:
                tiff = TiffScan(self.path)
            except (MmsubError, *_BAD_FILE):
                # OpenSlide knows what Aperio means by layouts that tifffile reads otherwise.
                return scales, _profile_of(handle)
            scales = tiff.scales or scales
            if tiff.is_jpeg and tiff.is_plain and tiff.sizes == handle.level_dimensions:
                self._tiff = tiff
            else:
                tiff.close()
        return scales, _profile_of(handle)

    def _open_picture(self) -> tuple[Scales, bytes | None]:
        try:
            image = Image.open(self.path, formats=("PNG", "JPEG"))
        except Image.DecompressionBombError:
            raise MmsubError(TOO_LARGE) from None
        with image:
            if image.mode not in ("RGB", "RGBA", "P"):
                is_grey = image.mode.startswith(("L", "I", "1"))
                raise MmsubError(NOT_COLOUR.format(": it is greyscale" if is_grey else ""))
            self._picture = openslide.ImageSlide(image.convert("RGBA"))
        self.size, self.downsamples = image.size, (1.0,)
        across, down = (_MICRONS_PER_INCH / max(dpi, 1) for dpi in image.info.get("dpi", (0, 0)))
        scales = {"resolution": (across, down)} if across < _MICRONS_PER_INCH else {}
        return scales, image.info.get("icc_profile")

    def _region(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Array:
        if self._tiff is not None:
            x, y = (start / self.downsamples[level] for start in corner)
            # Between two pixels OpenSlide interpolates, and it redraws a level's missing tiles.
            if not self._has_handles or (x.is_integer() and y.is_integer()):
                try:
                    return self._tiff.read(level, (round(x), round(y)), size, not self._has_handles)
                except MissingTile:
                    pass
        return np.asarray(self._handle().read_region(corner, level, size))

    def _in_srgb(self, rgb: Array) -> Array:
        """Done last, on the fewest pixels."""
        if self._to_srgb is None:
            return rgb
        return np.asarray(self._to_srgb.apply(Image.fromarray(rgb)))

    def _handle(self) -> Any:
        """One for each thread, so that a damaged tile fails only the read that met it."""
        if self._picture is not None:
            return self._picture
        thread = threading.get_ident()
        if thread not in self._handles:
            self._handles[thread] = openslide.OpenSlide(self.path)
        return self._handles[thread]

    def _own_scale(self, scales: Scales, fallback: float | None) -> float:
        believed = {
            place: across
            for place, (across, down) in scales.items()
            if FINEST_SCALE <= across <= COARSEST_SCALE and abs(down / across - 1) < _SCALES_AGREE
        }
        if believed and max(believed.values()) > (1 + _SCALES_AGREE) * min(believed.values()):
            stated = " and ".join(f"{v:.4g} µm/px in its {k}" for k, v in believed.items())
            raise MmsubError(
                f"The file gives {stated}. Set the right one for this slide, by its name, under "
                "microns_per_pixel in the data file."
            )
        if believed:
            return next(iter(believed.values()))
        if fallback:
            self.used_fallback = True
            return fallback
        cause = "The file does not give its µm/px."
        for across, down in scales.values():
            cause = (
                f"The file gives {across:.4g} by {down:.4g} µm/px, which is not a scanner's scale."
            )
        raise MmsubError(f"{cause} Set microns_per_pixel beside slides in the data file.")

    def _check_size(self) -> None:
        millimetres = max(self.size) * self.microns_per_pixel / 1000
        if millimetres > MAX_SIDE_MILLIMETRES:
            raise MmsubError(
                f"At {self.microns_per_pixel:.3g} µm/px the slide is {millimetres:.0f} mm long, "
                f"over the limit of {MAX_SIDE_MILLIMETRES}. Check microns_per_pixel."
            )


def _profile_of(handle: openslide.OpenSlide) -> bytes | None:
    return handle.color_profile.tobytes() if handle.color_profile else None


def _srgb_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is sRGB's own."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, "RGB", "RGB", intent)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        raise MmsubError(
            f"The file's ICC colour profile cannot be used ({error}). Export the slide again."
        ) from None
    colours = (51 * np.indices((6, 6, 6), np.uint8)).reshape(3, 1, -1).T
    changed = cv2.absdiff(np.asarray(transform.apply(Image.fromarray(colours))), colours)
    return transform if changed.mean() > 0.5 else None


def _is_unsupported(error: Exception) -> bool:
    found = re.search("unsupported|not supported|JPEG XR", str(error), re.IGNORECASE)
    # The JPEG decoder says that of the markers that it meets in a damaged tile.
    is_damage = re.search("marker|JPEG process|missing image file", str(error))
    return isinstance(error, openslide.OpenSlideError) and bool(found and not is_damage)


def _cannot_open(path: Path, error: Exception) -> MmsubError:
    if _is_unsupported(error):
        return MmsubError(
            f"OpenSlide {openslide.__library_version__} cannot decode this kind of {path.suffix} "
            f"file ({error}). Try the newest OpenSlide, which mmsub has without its tiatoolbox "
            "extra, or export the slide as a tiled TIFF."
        )
    return MmsubError(
        f"The file cannot be opened ({error}). It is cut short, damaged or in a format "
        "that OpenSlide does not read. Copy it again, or export it as a tiled TIFF."
    )
