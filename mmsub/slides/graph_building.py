"""From a table of nuclei to a graph."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mmsub._util.arrays import Array, Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub.slides.graphs import SlideGraph
from mmsub.slides.settings import (
    NUCLEUS_MEASURES,
    NUCLEUS_TYPES,
    GraphSettings,
    require_slides_extra,
)

if TYPE_CHECKING:
    import pandas as pd


MAX_MICRONS = 110_000


def graph_from_nuclei(
    nuclei: pd.DataFrame | Mapping[str, Any], settings: GraphSettings | None = None
) -> SlideGraph:
    """Build the SlideGraph+ graph of one slide's nuclei.

    Args:
        nuclei: Columns `x` and `y` in microns, and `type`: a name or a position in
            `NUCLEUS_TYPES[settings.detector]`. The columns of `NUCLEUS_MEASURES` are optional.
            A missing one is zero, and the graph's layout records that.
        settings: The study's graph modality, or the defaults.
    """
    require_slides_extra()
    from mmsub.slides.clustering import cluster_patches, delaunay_edges, group_means

    settings = GraphSettings.of(settings or GraphSettings())
    columns = _checked(nuclei, settings)
    side, per_row = settings.patch_microns, MAX_MICRONS
    cell = (columns["y"] // side).astype(np.int64) * per_row + (columns["x"] // side).astype(int)
    cells = np.unique(cell)
    corners = np.column_stack([cells % per_row, cells // per_row]) * side
    features = _patch_features(columns, np.searchsorted(cells, cell), settings)
    nodes = cluster_patches(
        corners,
        features,
        radius=settings.cluster_radius_microns,
        distance_decay=settings.distance_decay_per_micron,
        feature_decay=settings.feature_decay,
        cut=settings.cluster_cut,
    )
    # SlideGraph+ rounds a node's centre to a pixel of 0.25 µm.
    centres = np.round(4 * group_means(corners + side / 2, nodes)) / 4
    return SlideGraph(
        features=group_means(features, nodes).astype(np.float32),
        coordinates=centres,
        edges=delaunay_edges(centres, settings.edge_limit_microns),
        patch_features=features.astype(np.float32),
        patch_boxes=np.hstack([corners, corners + side]),
        patch_nodes=nodes,
        layout=settings.model_dump(exclude={"preparation"})
        | {"measures": [m for m in NUCLEUS_MEASURES if m in columns]},
    )


def _checked(nuclei: Any, settings: GraphSettings) -> dict[str, Array]:
    names = NUCLEUS_TYPES[settings.detector]
    if any(name not in nuclei for name in ("x", "y", "type")) or not len(nuclei["x"]):
        raise MmsubError("The table needs at least one nucleus, and the columns x, y and type.")
    types = np.asarray(nuclei["type"])
    if types.dtype.kind in "OUT":
        types = np.select([types == name for name in names], range(len(names)), -1)
    if not ((types >= 0) & (types < len(names)) & (types % 1 == 0)).all():
        raise MmsubError(f"A nucleus has an unknown type. Use one of: {', '.join(names)}.")
    columns = {"type": types.astype(np.int8)}
    for name in ("x", "y", *(name for name in NUCLEUS_MEASURES if name in nuclei)):
        values = columns[name] = np.asarray(nuclei[name])
        if values.dtype.kind not in "fiu" or not ((values >= 0) & (values < MAX_MICRONS)).all():
            raise MmsubError(
                f"The nuclei's {name} must be numbers from 0 to {MAX_MICRONS:,}. Give lengths in "
                "microns, and drop rows with gaps."
            )
    return columns


def _patch_features(columns: dict[str, Array], patch: Integers, settings: GraphSettings) -> Floats:
    totals = np.bincount(patch)

    def mean(values: Array | None) -> Floats:
        return np.zeros(len(totals)) if values is None else np.bincount(patch, values) / totals

    types = range(len(NUCLEUS_TYPES[settings.detector]))
    counts = [np.bincount(patch[columns["type"] == kind], minlength=len(totals)) for kind in types]
    area = columns.get("area")
    variance = mean(None if area is None else np.square(area, dtype=float)) - mean(area) ** 2
    means = [mean(columns.get(name)) for name in NUCLEUS_MEASURES]
    return np.column_stack([*counts, *means, np.sqrt(np.maximum(variance, 0))])
