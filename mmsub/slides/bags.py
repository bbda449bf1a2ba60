"""A patient's patches, loaded on demand."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsub.slides.feature_files import load_features
from mmsub.types import Floats, Integers


@dataclass(frozen=True)
class Patches:
    """One row for each patch.

    Attributes:
        features: Patches by features, in float32.
        boxes: Left, top, right and bottom in level-0 pixels. NaN where the file does not say.
        slides: Each patch's position in `Bag.slides`.
    """

    features: Floats
    boxes: Floats
    slides: Integers


@dataclass(frozen=True)
class SlideFeatures:
    """One slide's part of a bag."""

    name: str
    path: Path
    patches: int


@dataclass(frozen=True)
class Bag:
    """The `details` of the image modality."""

    slides: tuple[SlideFeatures, ...]

    def __len__(self) -> int:
        return sum(slide.patches for slide in self.slides)

    def load(self) -> Patches:
        features, boxes = [], []
        for slide in self.slides:
            values, corners, side = load_features(slide.path)
            features.append(values[: slide.patches])
            boxes.append(np.hstack([corners, corners + side])[: slide.patches])
        slides = np.repeat(np.arange(len(self.slides)), [slide.patches for slide in self.slides])
        return Patches(np.concatenate(features), np.concatenate(boxes), slides)
