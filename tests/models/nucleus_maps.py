"""Synthetic nucleus maps whose classes differ only in how their regions are arranged.

A map has islands of tumour, lymphocytes and stroma. How many there are, where they lie and what
they hold is drawn without regard to the class, which only decides which kind each island is. With
the default graph settings an island is one node, so the class shows in the edges alone.
"""

from dataclasses import replace

import numpy as np

from mmsub._util.arrays import Array, Floats, Integers
from mmsub.slides.graphs import SlideGraph

_TUMOUR, _LYMPHOCYTES, _STROMA = range(3)
# The kinds that are shuffled among each other. The others keep to their own part of the map.
_MINGLING = {
    "separate": (),
    "inflamed": (_TUMOUR, _LYMPHOCYTES),
    "excluded": (_LYMPHOCYTES, _STROMA),
    "invasive": (_TUMOUR, _STROMA),
}
ARRANGEMENTS = tuple(_MINGLING)
# For each kind of island: its small, medium and large nuclei.
_NUCLEI = np.array([(15, 40, 110), (220, 25, 5), (15, 45, 5)])
_AREAS = np.array([18.0, 40.0, 80.0])
# Islands are too far apart to be clustered together, and near enough to be joined by edges.
_ISLAND_MICRONS, _PITCH_MICRONS = 256, 768
_SHARE_PRESENT = 0.9


def draw_nuclei(
    arrangement: str, generator: np.random.Generator, side: int = 7
) -> dict[str, Array]:
    """The table that `graph_from_nuclei` takes, with up to `side` by `side` islands."""
    rows, columns = np.nonzero(generator.random((side, side)) < _SHARE_PRESENT)
    corners = np.column_stack([columns + rows % 2 / 2, rows]) * _PITCH_MICRONS
    kinds = _kinds(corners, arrangement, generator)
    density = generator.lognormal(0, 0.2) * generator.lognormal(0, 0.25, (len(kinds), 3))
    counts = generator.poisson(_NUCLEI[kinds] * density)
    island, types = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 3)
    x, y = (corners[island] + generator.uniform(0, _ISLAND_MICRONS, (len(island), 2))).T
    area = _AREAS[types] * generator.lognormal(0, 0.15, len(types))
    return {"x": x, "y": y, "type": types, "area": area}


def _kinds(corners: Floats, arrangement: str, generator: np.random.Generator) -> Integers:
    """Three sectors around the map's centre, of which two are then shuffled together."""
    x, y = (corners - corners.mean(axis=0)).T
    turns = (np.arctan2(y, x) / (2 * np.pi) + generator.random()) % 1
    kinds = np.empty(len(corners), np.intp)
    sizes = generator.multinomial(len(corners), [1 / 3] * 3)
    kinds[np.argsort(turns)] = np.repeat(np.arange(3), sizes)
    mingling = np.isin(kinds, _MINGLING[arrangement])
    kinds[mingling] = generator.permutation(kinds[mingling])
    return kinds


def rewired(graph: SlideGraph, generator: np.random.Generator) -> SlideGraph:
    """The same nodes and the same degrees, with the edges between nodes picked at random."""
    return replace(graph, edges=generator.permutation(len(graph))[graph.edges])
