"""Finding nuclei without weights, and measuring the nuclei of an instance map."""

from typing import Protocol

import cv2
import numpy as np
from skimage.segmentation import watershed

from mmsub._util.arrays import Array, Floats, Integers, Mask
from mmsub.slides.settings import NUCLEUS_MEASURES
from mmsub.slides.tissue import haematoxylin

NUCLEUS_COLUMNS = ("x", "y", "type", *NUCLEUS_MEASURES)
# In µm²: the smallest nucleus, and where medium and large ones begin.
_SIZES = (6, 20, 45)
# How much darker than its surroundings a nucleus is, at its edge and at its centre.
_EDGE_CONTRAST, _CENTRE_CONTRAST = 0.1, 0.12
_WEIGHT_OF_SHAPE = 0.025
_LARGEST_HOLE_PIXELS = 200


class Detector(Protocol):
    """Finds nuclei in a square of `core` pixels, given `margin` more on every side."""

    microns_per_pixel: float
    core: int
    margin: int

    def maps(self, rgb: Array, tissue: Mask) -> Array:
        """The part of the work that needs a network."""

    def nuclei(self, maps: Array, rgb: Array) -> Floats:
        """Rows of `NUCLEUS_COLUMNS`, in microns from the image's corner."""


def measure_nuclei(
    instances: Integers, rgb: Array, microns_per_pixel: float, types: Integers | None = None
) -> Floats:
    """Rows of `NUCLEUS_COLUMNS`. In the map `types`, 0 is none and 1 is the first type."""
    pixels = np.flatnonzero(instances)
    if not len(pixels):
        return np.empty((0, len(NUCLEUS_COLUMNS)), np.float32)
    labels = instances.ravel()[pixels]
    sizes = np.bincount(labels)
    nucleus, sizes = (np.cumsum(sizes > 0) - 1)[labels], sizes[sizes > 0]

    def mean(values: Array) -> Floats:
        return np.bincount(nucleus, values) / sizes

    rows, columns = np.divmod(pixels, instances.shape[1])
    stain = haematoxylin(rgb).ravel()[pixels].astype(float)
    x, y, darkness = mean(columns), mean(rows), mean(stain)
    # A pixel is a square, with a spread of 1/12 of its own.
    xx, yy = mean(columns**2) - x**2 + 1 / 12, mean(rows**2) - y**2 + 1 / 12
    uneven = np.hypot(xx - yy, 2 * (mean(rows * columns) - x * y))
    kind = np.zeros(len(sizes))
    if types is not None:
        votes = np.zeros((len(sizes), max(types.max(), 1) + 1), np.int32)
        np.add.at(votes, (nucleus, types.ravel()[pixels]), 1)
        kind = np.where(votes[:, 1:].any(axis=1), votes[:, 1:].argmax(axis=1), -1)
    measured = (
        (x + 0.5) * microns_per_pixel,
        (y + 0.5) * microns_per_pixel,
        kind,
        sizes * microns_per_pixel**2,
        np.sqrt((xx + yy + uneven) / (xx + yy - uneven)),
        np.maximum(darkness, 0),
        np.sqrt(np.maximum(mean(stain**2) - darkness**2, 0)),
    )
    return np.column_stack(measured).astype(np.float32)


class WatershedDetector:
    microns_per_pixel = 0.5
    core, margin = 1024, 32

    def maps(self, rgb: Array, tissue: Mask) -> Mask:
        return tissue

    def nuclei(self, tissue: Mask, rgb: Array) -> Floats:
        # A tile at the tissue's edge is mostly glass.
        left, top, width, height = cv2.boundingRect(tissue.view(np.uint8))
        right, bottom = left + width + self.margin, top + height + self.margin
        left, top = max(left - self.margin, 0), max(top - self.margin, 0)
        rgb, tissue = rgb[top:bottom, left:right], tissue[top:bottom, left:right]
        nuclei = measure_nuclei(_segment(rgb, tissue), rgb, self.microns_per_pixel)
        nuclei[:, :2] += np.array([left, top]) * self.microns_per_pixel
        size_class = np.searchsorted(_SIZES, nuclei[:, NUCLEUS_COLUMNS.index("area")]) - 1
        nuclei[:, NUCLEUS_COLUMNS.index("type")] = size_class
        return nuclei[size_class >= 0]


def _segment(rgb: Array, tissue: Mask) -> Integers:
    # Compressed, so that one threshold serves dense lymphocytes and pale tumour nuclei.
    stain = 1 - cv2.exp(-0.6 * haematoxylin(rgb))
    small = cv2.resize(stain, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    contrast = stain - cv2.resize(_blurred(small, 6), stain.shape[::-1])
    inside = _holes_filled((_blurred(contrast, 1) > _EDGE_CONTRAST) & tissue)
    darkness = _blurred(contrast, 2.5)
    # Depth inside the blob keeps a large nucleus with clumped chromatin in one piece.
    depth = _blurred(cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, 5), 1)
    height = darkness + _WEIGHT_OF_SHAPE * depth
    highest = cv2.dilate(height, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9)))
    peaks = (height == highest) & (darkness > _CENTRE_CONTRAST) & inside
    return watershed(-height, cv2.connectedComponents(peaks.view(np.uint8))[1], mask=inside)


def _blurred(image: Array, pixels: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), pixels)


def _holes_filled(mask: Mask) -> Mask:
    """Only small holes: a ring of touching nuclei encloses a gland's lumen."""
    _, holes, stats, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8), connectivity=4)
    return mask | (stats[:, cv2.CC_STAT_AREA] < _LARGEST_HOLE_PIXELS).take(holes.astype(np.intp))
