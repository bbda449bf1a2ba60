"""A patient's graphs as a few dozen numbers, for models that do not pass messages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mmsub._util.arrays import Floats
from mmsub.slides.settings import NUCLEUS_MEASURES, NUCLEUS_TYPES, GraphSettings

if TYPE_CHECKING:
    from mmsub.slides.graphs import SlideGraph


_STATISTICS = ("mean", "spread", "top tenth", "likeness of neighbours")
_MOST_NUCLEI_PER_SQUARE_MICRON = 0.015


def summary_names(settings: GraphSettings) -> list[str]:
    names = settings.node_feature_names()
    described = [f"{name}: {statistic}" for statistic in _STATISTICS for name in names]
    return [*described, "edges per node"]


def node_ceilings(settings: GraphSettings) -> Floats:
    """The highest plausible value of each node feature. The lowest is zero."""
    count = _MOST_NUCLEI_PER_SQUARE_MICRON * settings.patch_microns**2
    counts = [count] * len(NUCLEUS_TYPES[settings.detector])
    return np.array([*counts, *NUCLEUS_MEASURES.values(), NUCLEUS_MEASURES["area"]])


def summary_ranges(settings: GraphSettings) -> Floats:
    """Features by lowest and highest."""
    top = np.log1p(node_ceilings(settings))
    highest = np.r_[top, top / 2, top, np.ones_like(top), 6]
    lowest = np.r_[np.zeros(3 * len(top)), -np.ones_like(top), 0]
    return np.column_stack([lowest, highest])


def summarise(graphs: Sequence[SlideGraph]) -> Floats:
    """Statistics of log(1 + feature) over the tissue, and how alike it is along the edges."""
    patches = np.log1p(np.vstack([graph.patch_features for graph in graphs]), dtype=float)
    top_tenth = np.sort(patches, axis=0)[-(len(patches) // 10 + 1) :].mean(axis=0)
    ends = np.log1p(np.hstack([graph.features[graph.edges] for graph in graphs]), dtype=float)
    likeness = np.zeros(patches.shape[1])
    if ends.size:
        sources, targets = ends - ends.mean(axis=(0, 1))
        likeness = (sources * targets).mean(axis=0) / ((sources**2).mean(axis=0) + 1e-9)
    degree = ends.shape[1] / sum(map(len, graphs))
    return np.r_[patches.mean(axis=0), patches.std(axis=0), top_tenth, likeness, degree]
