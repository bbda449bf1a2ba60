"""A slide's top patches merged into boxes, and the nuclei in each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mmsub.explanation._slide_scores import SlideScores
from mmsub.slides.graphs import SlideGraph
from mmsub.types import Floats, Mask

SIDES = ("left", "top", "right", "bottom")
_TOP_SHARE = 0.2
_MOST_REGIONS = 5
# In patch widths: far enough for patches that share a side, and not for those that share a corner.
_NEIGHBOUR_DISTANCE = 1.2


def top_regions(found: SlideScores) -> list[dict[str, Any]]:
    """Groups of neighbouring top patches. The first lifts the slide's score the most."""
    top = found.scores >= np.quantile(found.scores, 1 - _TOP_SHARE)
    # Where many patches tie, those that are merely typical are not at the top.
    top &= (found.scores > np.median(found.scores)) | (found.scores == found.scores.max())
    boxes, scores = found.boxes[top], found.scores[top]
    reach = _NEIGHBOUR_DISTANCE * np.median(boxes[:, 2] - boxes[:, 0])
    pairs = KDTree(_centres(boxes)).query_pairs(reach, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(boxes), len(boxes)))
    _, group_of = connected_components(links, directed=False)
    lift = np.bincount(group_of, scores - np.median(found.scores))
    regions = []
    for rank, group in enumerate(np.argsort(-lift, kind="stable")[:_MOST_REGIONS], start=1):
        own = group_of == group
        corners = [*boxes[own, :2].min(axis=0), *boxes[own, 2:].max(axis=0)]
        box = dict(zip(SIDES, map(round, corners), strict=True))
        score = float(scores[own].mean())
        regions.append({"region": rank, **box, "patches": int(own.sum()), "score": score})
    return regions


def nuclei_in(region: dict[str, Any], graph: SlideGraph, names: Sequence[str]) -> dict[str, float]:
    """Counts by type, and measures averaged over nuclei, of the graph's patches in the box."""
    corners = np.array([region[side] for side in SIDES]) * graph.microns_per_pixel
    centres = _centres(graph.patch_boxes)
    inside: Mask = ((centres >= corners[:2]) & (centres < corners[2:])).all(axis=1)
    is_count = np.array([name.endswith(" nuclei") for name in names])
    features = graph.patch_features[inside].astype(float)
    nuclei = features[:, is_count].sum(axis=1)
    if not nuclei.sum():
        return {}
    summary = np.where(is_count, features.sum(axis=0), nuclei @ features / nuclei.sum())
    return dict(zip(names, summary.round(2).tolist(), strict=True))


def _centres(boxes: Floats) -> Floats:
    return (boxes[:, :2] + boxes[:, 2:]) / 2
