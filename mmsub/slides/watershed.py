"""Nuclei without weights: blobs of haematoxylin, split by a watershed."""

import cv2
import numpy as np
from skimage.segmentation import watershed

from mmsub.slides.nuclei import NUCLEUS_COLUMNS, measure_nuclei
from mmsub.slides.stains import haematoxylin
from mmsub.types import Array, Floats, Integers, Mask

# In µm²: the smallest nucleus, and where medium and large ones begin.
_SIZES = (6, 20, 45)
# How much darker than its surroundings a nucleus is, at its edge and at its centre.
_EDGE_CONTRAST, _CENTRE_CONTRAST = 0.1, 0.12
_WEIGHT_OF_SHAPE = 0.025
_LARGEST_HOLE_PIXELS = 200


class WatershedDetector:
    microns_per_pixel = 0.5
    core, margin = 1024, 32

    def __call__(self, rgb: Array, tissue: Mask) -> Floats:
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
