"""Measuring the nuclei of an instance map, all at once."""

from typing import Protocol

import numpy as np

from mmsub.slides.settings import NUCLEUS_MEASURES
from mmsub.slides.stains import haematoxylin
from mmsub.types import Array, Floats, Integers, Mask

NUCLEUS_COLUMNS = ("x", "y", "type", *NUCLEUS_MEASURES)


class Detector(Protocol):
    """Finds nuclei in a square of `core` pixels, given `margin` more on every side."""

    microns_per_pixel: float
    core: int
    margin: int

    def __call__(self, rgb: Array, tissue: Mask) -> Floats:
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
