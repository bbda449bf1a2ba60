"""SlideGraph+: patches clustered into nodes, and nodes joined by Delaunay edges.

tiatoolbox fills a matrix of all pairs. Pairs beyond the radius have no similarity, so this keeps
only the near ones, and time and memory grow with the number of patches.
"""

import numpy as np
from scipy.cluster.hierarchy import fcluster
from scipy.spatial import Delaunay, KDTree, QhullError

from mmsub.slides.linkage import average_linkage
from mmsub.types import Floats, Integers


def cluster_patches(
    points: Floats,
    features: Floats,
    *,
    radius: float,
    distance_decay: float,
    feature_decay: float,
    cut: float,
) -> Integers:
    """Each patch's node, by average linkage on one minus the similarity, up to `cut`."""
    if len(points) == 1:
        return np.zeros(1, np.intp)
    first, second = KDTree(points).query_pairs(np.nextafter(radius, 0), output_type="ndarray").T

    def similarity(values: Floats, decay: float) -> Floats:
        columns = np.ascontiguousarray(values.T, float)
        return np.exp(-decay * np.sqrt(sum((c[first] - c[second]) ** 2 for c in columns)))

    distances = 1 - similarity(features, feature_decay) * similarity(points, distance_decay)
    linkage = average_linkage(len(points), first, second, distances)
    return fcluster(linkage, cut, criterion="distance").astype(np.intp) - 1


def group_means(values: Floats, groups: Integers) -> Floats:
    sums = np.column_stack([np.bincount(groups, column) for column in values.T])
    return sums / np.bincount(groups)[:, None]


def delaunay_edges(points: Floats, limit: float) -> Integers:
    """Edges no longer than `limit`, in both directions, as sorted rows of sources and targets."""
    try:
        starts, targets = Delaunay(points).vertex_neighbor_vertices
        sources = np.repeat(np.arange(len(points)), np.diff(starts))
    except QhullError:
        # Under three points, or all on one line: their Delaunay graph is the path along it.
        path = np.lexsort(points.T)
        sources, targets = np.r_[path[:-1], path[1:]], np.r_[path[1:], path[:-1]]
    edges = np.array([sources, targets], dtype=np.int64)
    edges = edges[:, np.linalg.norm(points[sources] - points[targets], axis=1) <= limit]
    return edges[:, np.lexsort(edges[::-1])]
