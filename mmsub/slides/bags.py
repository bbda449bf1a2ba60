"""A patient's patches and graphs, loaded on demand."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmsub._util.arrays import Array, Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub.slides.feature_files import load_boxes, load_features
from mmsub.slides.graphs import SlideGraph
from mmsub.slides.stored import StoredSlide

if TYPE_CHECKING:
    from mmsub.slides.backbone import Backbone


@dataclass(frozen=True)
class Bag:
    """The `details` of the image modality. Every method gives the patches in the same order.

    Attributes:
        slides: The patient's slides.
        counts: How many of each slide's patches, from its first, are in the bag.
    """

    slides: tuple[StoredSlide, ...]
    counts: tuple[int, ...]

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def digest(self) -> str:
        """The patches' values show in their mean, which is the patient's compact features."""
        return repr(self.counts)

    def features(self, rows: Integers | None = None) -> Floats:
        """Patches by features, in float32. With `rows`, which must rise, only those are read."""
        if rows is None:
            parts = [load_features(slide.path)[:n] for slide, n in self._parts()]
        else:
            starts = np.cumsum([0, *self.counts[:-1]])
            by_slide = np.split(rows, np.searchsorted(rows, starts[1:]))
            parts = [
                load_features(slide.path, own - start)
                for slide, start, own in zip(self.slides, starts, by_slide, strict=True)
                if len(own)
            ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def boxes(self) -> Floats:
        """Left, top, right and bottom in level-0 pixels. NaN where the file does not say."""
        return np.concatenate([load_boxes(slide.path)[:n] for slide, n in self._parts()])

    def sources(self) -> Integers:
        """Each patch's position in `slides`."""
        return np.repeat(np.arange(len(self.slides)), self.counts)

    def pixels(self, backbone: Backbone, rows: Integers | None = None) -> Array:
        """The patches, or those at `rows`, as `backbone` takes them: uint8, RGB last."""
        rows = np.arange(len(self)) if rows is None else rows
        boxes, sources = self.boxes()[rows], self.sources()[rows]
        if np.isnan(boxes).any():
            raise MmsubError(
                "These feature files do not say where their patches lie. Prepare the slides with "
                "`mmsub slides` instead."
            )
        pixels = np.empty((len(boxes), backbone.crop, backbone.crop, 3), np.uint8)
        for source in np.unique(sources):
            with self.slides[source].slide_file().open() as slide:
                for row in np.flatnonzero(sources == source):
                    pixels[row] = slide.read_patch(boxes[row], backbone)
        return pixels

    def _parts(self) -> list[tuple[StoredSlide, int]]:
        return list(zip(self.slides, self.counts, strict=True))


@dataclass(frozen=True)
class Graphs:
    """The `details` of the graph modality: one graph for each of the patient's slides."""

    slides: tuple[StoredSlide, ...]
    digest: str = ""

    def load(self) -> list[SlideGraph]:
        return [SlideGraph.load(slide.path) for slide in self.slides]
