"""Separating haematoxylin from eosin, by Ruifrok and Johnston's colour deconvolution."""

import cv2
import numpy as np

from mmsub.types import Array

# How much red, green and blue each stain absorbs.
STAINS = np.array([(0.65, 0.70, 0.29), (0.07, 0.99, 0.11)])

_DENSITY = -np.log(np.maximum(np.arange(256), 4) / 255).astype(np.float32)
_UNMIXING = np.linalg.pinv(STAINS).T.astype(np.float32)


def haematoxylin(rgb: Array) -> Array:
    return cv2.transform(cv2.LUT(rgb, _DENSITY), _UNMIXING[:1])


def eosin(rgb: Array) -> Array:
    return cv2.transform(cv2.LUT(rgb, _DENSITY), _UNMIXING[1:])
