"""SlideGraph+: patches clustered into nodes, and nodes joined by Delaunay edges.

The average linkage is given only some pairs, and all others are at distance 1. A grid of patches is
full of ties, so it takes the steps of SciPy's nearest-neighbour chain in the same order and with
the same arithmetic.
"""

import numba
import numpy as np
from scipy.cluster.hierarchy import fcluster
from scipy.sparse import csr_array
from scipy.spatial import Delaunay, KDTree, QhullError

from mmsub._util.arrays import Array, Floats, Integers


def average_linkage(count: int, first: Integers, second: Integers, distances: Floats) -> Floats:
    """The matrix that `scipy.cluster.hierarchy.linkage` gives for the full set of distances."""
    near = distances < 1
    first, second, distances = first[near], second[near], distances[near]
    both_ways = (np.r_[first, second], np.r_[second, first])
    rows = csr_array((np.tile(distances, 2), both_ways), shape=(count, count))
    bounds = rows.indptr.astype(np.int64)
    merges = _merge_all(bounds[:-1].copy(), bounds[1:], rows.indices.astype(np.int32), rows.data)
    return _number_clusters(merges[np.argsort(merges[:, 2], kind="stable")])


@numba.njit(cache=True)
def _merge_all(starts: Array, ends: Array, neighbours: Array, distances: Array) -> Array:
    """Cluster `c` is at `distances[e]` from `neighbours[e]`, for `starts[c] <= e < ends[c]`."""
    count, used = len(starts), len(neighbours)
    merges = np.empty((count - 1, 4))
    sizes, scratch, chain = np.ones(count), np.ones(count), np.empty(count, np.int64)
    length = lowest = 0
    for step in range(count - 1):
        if length == 0:
            while sizes[lowest] == 0:
                lowest += 1
            chain[0], length = lowest, 1
        while True:
            x, previous = chain[length - 1], chain[length - 2] if length > 1 else -1
            y, least = previous, 1.0
            for entry in range(starts[x], ends[x]):
                other, distance = neighbours[entry], distances[entry]
                wins_tie = y != previous and (other == previous or other < y)
                if distance < least or (distance == least and wins_tie):
                    y, least = other, distance
            if y < 0:
                y = x + 1
                while sizes[y] == 0:
                    y += 1
            if y == previous:
                break
            chain[length] = y
            length += 1
        length -= 2
        x, y = min(x, y), max(x, y)
        while used + ends[x] - starts[x] + ends[y] - starts[y] > len(neighbours):
            neighbours, distances = _doubled(neighbours), _doubled(distances)
        used = _join(x, y, sizes, starts, ends, neighbours, distances, used, scratch)
        sizes[x], sizes[y] = 0, sizes[x] + sizes[y]
        merges[step, 0], merges[step, 1], merges[step, 2], merges[step, 3] = x, y, least, sizes[y]
    return merges


@numba.njit(cache=True)
def _doubled(values: Array) -> Array:
    return np.concatenate((values, values))


@numba.njit(cache=True)
def _join(
    x: int,
    y: int,
    sizes: Array,
    starts: Array,
    ends: Array,
    neighbours: Array,
    distances: Array,
    used: int,
    from_y: Array,
) -> int:
    """Write the union's row at `used`, under the number `y`, and return where it ends."""
    start = used
    for entry in range(starts[y], ends[y]):
        from_y[neighbours[entry]] = distances[entry]
    for cluster in (x, y):
        for entry in range(starts[cluster], ends[cluster]):
            other = neighbours[entry]
            from_x = distances[entry] if cluster == x else 1.0
            # A neighbour of both is met twice, and is done the first time.
            if other != x and other != y and (cluster == x or from_y[other] < 1):
                mean = (sizes[x] * from_x + sizes[y] * from_y[other]) / (sizes[x] + sizes[y])
                neighbours[used], distances[used] = other, mean
                used += 1
            from_y[other] = 1.0
    starts[y], ends[y] = start, used
    for entry in range(start, used):
        other = neighbours[entry]
        kept = starts[other]
        for back in range(starts[other], ends[other]):
            if neighbours[back] != x and neighbours[back] != y:
                neighbours[kept], distances[kept] = neighbours[back], distances[back]
                kept += 1
        neighbours[kept], distances[kept], ends[other] = y, distances[entry], kept + 1
    return used


@numba.njit(cache=True)
def _number_clusters(merges: Array) -> Array:
    """Name the two sides of each merge as SciPy does: step `i` makes cluster `count + i`."""
    count = len(merges) + 1
    parent = np.arange(2 * count - 1)
    for step in range(count - 1):
        a, b = _root(parent, int(merges[step, 0])), _root(parent, int(merges[step, 1]))
        merges[step, 0], merges[step, 1] = min(a, b), max(a, b)
        parent[a] = parent[b] = count + step
    return merges


@numba.njit(cache=True)
def _root(parent: Array, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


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
