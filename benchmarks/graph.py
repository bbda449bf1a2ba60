"""Building a SlideGraph+ graph, against tiatoolbox's SlideGraphConstructor."""

import argparse
import math
import sys
from typing import Any

import numpy as np

from mmsub._util.arrays import Array, Floats
from mmsub.slides.clustering import cluster_patches, delaunay_edges, group_means


def run(arguments: list[str]) -> dict[str, Any]:
    from tiatoolbox.tools.graph import SlideGraphConstructor

    from benchmarks._slides import peak_megabytes, timed

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patches", type=int, default=10_000, help="the peer needs 5 GB for this")
    points, features = patches(parser.parse_args(arguments).patches)
    # Loads the compiled code, as the import above loaded the peer.
    build(*patches(100))
    ours, seconds = timed(lambda: build(points, features))
    theirs, peer_seconds = timed(
        lambda: SlideGraphConstructor.build(
            points, features, lambda_d=0.001, feature_range_thresh=None
        )
    )
    large = "from benchmarks.graph import build, patches; build(*patches(100_000))"
    return {
        "patches": len(points),
        "nodes": len(ours["x"]),
        "edges": ours["edge_index"].shape[1] // 2,
        "same_nodes": np.array_equal(ours["coordinates"], theirs["coordinates"])
        and np.allclose(ours["x"], theirs["x"]),
        "same_edges": np.array_equal(ours["edge_index"], theirs["edge_index"]),
        "peer_seconds": round(peer_seconds, 2),
        "seconds": round(seconds, 3),
        "peer": "tiatoolbox",
        "ratio": round(peer_seconds / seconds),
        "megabytes_at_100000": peak_megabytes([sys.executable, "-c", large]),
    }


def patches(count: int, seed: int = 0) -> tuple[Floats, Floats]:
    """A grid of 512 px patches with gaps, and counts of five types of nuclei, which often tie."""
    rng = np.random.default_rng(seed)
    side = math.ceil(math.sqrt(count / 0.85))
    cells = np.column_stack(np.divmod(np.sort(rng.choice(side**2, count, replace=False)), side))
    richness = 1.1 + np.sin(cells @ rng.normal(0, 0.1, (2, 5)))
    return cells * 512.0 + 256, rng.poisson(richness * (40, 15, 20, 1, 5)).astype(float)


def build(points: Floats, features: Floats) -> dict[str, Array]:
    """With the paper's figures, in pixels."""
    nodes = cluster_patches(
        points, features, radius=2000, distance_decay=0.001, feature_decay=0.001, cut=0.8
    )
    centres = np.round(group_means(points, nodes))
    edges = delaunay_edges(centres, 4000)
    return {"x": group_means(features, nodes), "coordinates": centres, "edge_index": edges}
