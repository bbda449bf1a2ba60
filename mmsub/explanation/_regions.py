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
_TOP_SHARE, _MOST_PATCHES = 0.2, 200
_MOST_REGIONS = 5
# In patch widths: far enough for patches that share a side, and not for those that share a corner.
_NEIGHBOUR_DISTANCE = 1.2


def top_regions(found: SlideScores) -> list[dict[str, Any]]:
    """Groups of neighbouring patches that move the logits most, from the most influential.

    They are not picked by score. A mild tumour is called mild although its stroma looks milder
    still, so the tissue that decides a call can score below the rest of its slide.
    """
    share = min(_TOP_SHARE, _MOST_PATCHES / len(found.boxes))
    top = found.influence >= np.quantile(found.influence, 1 - share)
    # Where most patches tie, they have no influence, and are not at the top.
    top &= (found.influence > 0) | (found.influence == found.influence.max())
    boxes, scores = found.boxes[top], found.scores[top]
    reach = _NEIGHBOUR_DISTANCE * np.median(boxes[:, 2] - boxes[:, 0])
    pairs = KDTree(_centres(boxes)).query_pairs(reach, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(boxes), len(boxes)))
    _, group_of = connected_components(links, directed=False)
    influence = np.bincount(group_of, found.influence[top])
    regions = []
    for rank, group in enumerate(np.argsort(-influence, kind="stable")[:_MOST_REGIONS], start=1):
        own = group_of == group
        corners = [*boxes[own, :2].min(axis=0), *boxes[own, 2:].max(axis=0)]
        box = dict(zip(SIDES, map(round, corners), strict=True))
        measures = {"score": float(scores[own].mean()), "influence": float(influence[group])}
        regions.append({"region": rank, **box, "patches": int(own.sum()), **measures})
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
