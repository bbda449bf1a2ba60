"""Quality control: whether a slide is a brightfield scan of H&E, and in focus.

Both measures are ratios, so a paler or darker stain leaves them almost unchanged.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from mmsub._util.arrays import Array, Mask
from mmsub.slides.overview import Overview
from mmsub.slides.reader import UnreadableRegion
from mmsub.slides.tissue import optical_density, saturation

# Sharp H&E has 0.6 to 1. A Gaussian blur of 2 µm, which hides the chromatin, gives 0.45.
MIN_SHARPNESS = 0.48
# H&E has 0.3 or more, haematoxylin alone 0.07, and DAB less than 0.
MIN_EOSIN = 0.15
_WINDOWS, _WINDOW_PIXELS, _WINDOW_MICRONS_PER_PIXEL = 24, 64, 1.0
# In grey levels: the fine detail that a sensor and JPEG add to a blank field.
_NOISE = 0.7
_BLURRED_TO_NOTE, _BLURRED_TO_REFUSE = 1 / 4, 2 / 3


@dataclass(frozen=True)
class Quality:
    """`refusal` is empty if the slide passes. The measures are None where there is no tissue."""

    refusal: str = ""
    sharpness: float | None = None
    eosin: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_blurred(self) -> bool:
        return self.sharpness is not None and self.sharpness < MIN_SHARPNESS


def check_quality(overview: Overview) -> Quality:
    if _is_dark_field(overview.picture):
        return Quality("The slide is a dark-field or fluorescence image, not H&E.")
    threshold = overview.settings.saturation_threshold
    windows = [(rgb, saturation(rgb, median=3) > threshold) for rgb in _windows(overview)]
    windows = [(rgb, stained) for rgb, stained in windows if stained.any()]
    if not windows:
        return Quality()
    sharpness = np.array([_sharpness(rgb) for rgb, _ in windows])
    blurred = np.mean(sharpness < MIN_SHARPNESS)
    eosin = _eosin(np.concatenate([rgb[stained] for rgb, stained in windows]))
    refusal, notes = "", []
    if blurred > _BLURRED_TO_REFUSE:
        refusal = (
            "The scan is out of focus, or shows only pen ink. Scan it again."
            if eosin >= MIN_EOSIN
            else "The slide shows only pen ink, or a stain that is not H&E and is out of focus."
        )
    elif eosin < MIN_EOSIN:
        refusal = "The stain is not H&E: it shows no eosin, as in an immunostain."
    elif blurred > _BLURRED_TO_NOTE:
        notes.append(f"About {blurred:.0%} of the tissue is out of focus.")
    return Quality(refusal, round(float(np.median(sharpness)), 2), round(eosin, 2), tuple(notes))


def _is_dark_field(picture: Array) -> bool:
    """Mostly dark. A brightfield scan that is padded with black still has glass or pink in it."""
    red, green, blue = cv2.split(picture[:: len(picture) // 256 + 1, :: len(picture) // 256 + 1])
    dimmest = np.minimum(np.minimum(red, green), blue)
    # Pure white lies outside the scan.
    scanned = dimmest < 255
    dark = (green < 30) & (np.minimum(red, blue) < 30)
    lit = scanned & ~dark
    is_mostly_dark = np.count_nonzero(dark) > 0.4 * np.count_nonzero(scanned)
    has_little_glass = np.count_nonzero(lit & (dimmest > 50)) <= 0.4 * np.count_nonzero(lit)
    return bool(is_mostly_dark and has_little_glass)


def _windows(overview: Overview) -> list[Array]:
    """Small squares spread over the tissue. Where none was found, over whatever has colour."""
    slide, settings = overview.slide, overview.settings
    found: Mask = overview.mask
    found_downsample = overview.side / overview.cell
    if not overview.has_tissue():
        found = saturation(overview.balanced(overview.picture), 3) > settings.saturation_threshold
        found_downsample = overview.picture_downsample
    downsample = max(_WINDOW_MICRONS_PER_PIXEL / slide.microns_per_pixel, 1)
    side = _WINDOW_PIXELS * downsample
    step = max(1, round(side / found_downsample))
    grid = tuple(max(1, length // step) for length in found.shape[::-1])
    whole = found[: grid[1] * step, : grid[0] * step].view(np.uint8)
    filled = cv2.resize(whole * np.uint8(255), grid, interpolation=cv2.INTER_AREA)
    places = np.argwhere(filled > filled.max() // 2)[:, ::-1] * step * found_downsample
    count = min(_WINDOWS, len(places))
    pixels = [max(1, min(_WINDOW_PIXELS, int(length / downsample))) for length in slide.size]
    windows = []
    for place in places[((np.arange(count) + 0.5) * len(places) / max(count, 1)).astype(int)]:
        x, y = np.clip(place, 0, np.maximum(np.subtract(slide.size, side), 0))
        try:
            rgb = slide.read_scaled(x, y, (pixels[0], pixels[1]), downsample)
        except UnreadableRegion:
            continue
        windows.append(overview.balanced(rgb))
    return windows


def _sharpness(rgb: Array) -> float:
    """Detail of about a pixel, over detail twice as coarse."""
    green = cv2.extractChannel(rgb, 1).astype(np.float32)
    fine, middle, coarse = (cv2.GaussianBlur(green, (0, 0), sigma) for sigma in (0.7, 1.4, 2.8))
    inner = np.s_[3:-3, 3:-3] if min(green.shape) > 8 else np.s_[:]
    detail = max((fine - middle)[inner].var() - _NOISE**2, 0)
    return float(np.sqrt(detail / max((middle - coarse)[inner].var(), _NOISE**2)))


def _eosin(stained: Array) -> float:
    """Eosin alone absorbs far more green than red or blue. This is the excess, as a share.

    It is taken at the upper quartile, because nuclei, blood and ink have little of it.
    """
    red, green, blue = optical_density(stained).T
    excess = (green - np.maximum(red, blue)) / np.maximum(green, 0.05)
    return float(np.quantile(excess, 0.75))
