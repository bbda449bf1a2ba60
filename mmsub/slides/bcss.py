"""Tissue by the ResNet50-UNet trained on BCSS, with the paper's clean-up."""

from pathlib import Path

import cv2
import numpy as np
from skimage.morphology import remove_small_holes, remove_small_objects
from torch.nn.functional import interpolate

from mmsub.slides.tiatoolbox_models import QuickNetwork
from mmsub.types import Array, Floats, Mask

# Tumour, stroma, inflammation and necrosis come first. The last class holds glass and fat.
_OTHER = 4
_SMALLEST_OBJECT, _SMALLEST_HOLE, _CLOSING = 10_000, 1_000, 11


class BcssSegmenter:
    """Segments a square of `core` pixels, given `margin` more on every side."""

    microns_per_pixel = 0.25
    core, margin = 512, 256

    def __init__(self, weights: Path | None, device: str) -> None:
        self.network = QuickNetwork("bcss", weights, device)

    def __call__(self, rgb: Array) -> Mask:
        tissue = clean_up(self.probabilities(rgb).argmax(axis=0) != _OTHER)
        return tissue[self.margin : -self.margin, self.margin : -self.margin]

    def probabilities(self, rgb: Array) -> Floats:
        """Classes by height by width."""
        halved = self.network(rgb[None]).float().softmax(1)
        return interpolate(halved, scale_factor=2, mode="bilinear")[0].cpu().numpy()


def clean_up(tissue: Mask) -> Mask:
    """The margin is wider than a speck or a hole, so no mask of the whole slide is needed."""
    tissue = remove_small_objects(tissue, max_size=_SMALLEST_OBJECT - 1)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (_CLOSING, _CLOSING))
    closed = cv2.morphologyEx(tissue.view(np.uint8), cv2.MORPH_CLOSE, disc).view(bool)
    return remove_small_holes(closed, max_size=_SMALLEST_HOLE - 1)
