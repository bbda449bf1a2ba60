"""An encoder without weights: statistics of a patch's stains and of their detail at four scales."""

import cv2
import numpy as np

from mmsub.slides.stains import eosin, haematoxylin
from mmsub.types import Array, Floats


class TextureEncoder:
    resize = crop = 128
    batch = 16

    def __call__(self, pixels: Array) -> Floats:
        features = [_describe(haematoxylin(rgb)) + _describe(eosin(rgb)) for rgb in pixels]
        return np.array(features, np.float32)


def _describe(stain: Array) -> list[float]:
    ordered = np.sort(stain, axis=None)
    features = [stain.mean(), stain.std(), *ordered[[len(ordered) // 20, -len(ordered) // 20]]]
    for _ in range(4):
        coarser = cv2.pyrDown(stain)
        detail = stain - cv2.pyrUp(coarser)
        features += [np.abs(detail).mean(), detail.std()]
        stain = coarser
    return features
