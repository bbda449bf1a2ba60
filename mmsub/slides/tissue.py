"""Separating stains, and telling tissue from glass and from pen ink."""

import cv2
import numpy as np

from mmsub._util.arrays import Array, Mask

# How much red, green and blue each stain absorbs.
STAINS = np.array([(0.65, 0.70, 0.29), (0.07, 0.99, 0.11)])
_DENSITY = -np.log(np.maximum(np.arange(256), 4) / 255).astype(np.float32)
_UNMIXING = np.linalg.pinv(STAINS).T.astype(np.float32)
# The scale to which a patch is reduced for the tissue test.
TEST_MICRONS_PER_PIXEL = 2.0
_GREEN_OVER_RED = 15
_INK_SATURATION = 60
_GRAIN_OF_TISSUE = 0.6
# Tinted glass is bright, weakly coloured and even, and covers a fair part of the slide.
_GLASS_BRIGHTNESS, _GLASS_SATURATION, _GLASS_SPREAD, _GLASS_SHARE = 150, 80, 6, 0.05


def optical_density(rgb: Array) -> Array:
    return cv2.LUT(rgb, _DENSITY)


def haematoxylin(rgb: Array) -> Array:
    return cv2.transform(optical_density(rgb), _UNMIXING[:1])


def eosin(rgb: Array) -> Array:
    return cv2.transform(optical_density(rgb), _UNMIXING[1:])


def saturation(rgb: Array, median: int = 7) -> Array:
    return cv2.medianBlur(cv2.extractChannel(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV), 1), median)


def has_grain(rgb: Array) -> Mask:
    """Where there is fine detail. Glass has none, nor has ink, which lies out of focus above it."""
    green = cv2.extractChannel(rgb, 1)
    detail = cv2.absdiff(green, cv2.medianBlur(green, 3))
    return cv2.boxFilter(detail, cv2.CV_32F, (9, 9)) >= _GRAIN_OF_TISSUE


def tinted_glass(rgb: Array, threshold: int) -> Array | None:
    """The colour of the glass, if it is saturated enough for parts of it to pass as tissue."""
    saturations = saturation(rgb, median=3)
    tinted = (saturations > 0.75 * threshold) & (saturations < _GLASS_SATURATION)
    if tinted.mean() < _GLASS_SHARE:
        return None
    colours = rgb[tinted & ~has_grain(rgb) & (cv2.extractChannel(rgb, 1) > _GLASS_BRIGHTNESS)]
    if len(colours) < _GLASS_SHARE * np.count_nonzero(cv2.extractChannel(rgb, 1) < 255):
        return None
    glass = np.median(colours, axis=0)
    return glass if np.median(np.abs(colours - glass).max(axis=1)) <= _GLASS_SPREAD else None


def pen_ink(rgb: Array, saturations: Array) -> Mask:
    """Green or blue, which H&E never is, or any strong or black colour without grain."""
    red, green, _ = cv2.split(rgb)
    strong = (saturations > _INK_SATURATION) | (np.maximum(red, green) < 50)
    ink = (cv2.subtract(green, red) > _GREEN_OVER_RED) | (strong & ~has_grain(rgb))
    # Specks are not strokes, and a stroke has a pale fringe.
    strokes = cv2.erode(ink.view(np.uint8), np.ones((7, 7), np.uint8))
    return cv2.dilate(strokes, np.ones((15, 15), np.uint8)).view(bool)
