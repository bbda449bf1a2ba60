from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from benchmarks.graph import build, patches
from mmsub._util.errors import MmsubError
from mmsub.slides.clustering import average_linkage
from mmsub.slides.graph_building import graph_from_nuclei
from mmsub.slides.graph_summary import summarise, summary_names
from mmsub.slides.graphs import SlideGraph
from mmsub.slides.settings import GraphSettings
from mmsub.study import load_study

DEFAULTS = load_study({"classes": ["a", "b"], "modalities": {"graph": {}}})


def nuclei(kind_at=lambda x, y: x // 1000 % 3, count=40_000):
    x, y = np.random.default_rng(0).uniform(0, 6000, (2, count))
    return pd.DataFrame({"x": x, "y": y, "type": kind_at(x, y).astype(int)})


@given(st.integers(2, 40), st.floats(0, 1), st.integers(0, 999))
def test_the_linkage_is_scipys_even_among_ties(count, density, seed):
    rng = np.random.default_rng(seed)
    first, second = np.triu_indices(count, 1)
    near = rng.random(len(first)) < density
    distances = np.where(near, rng.integers(0, 5, len(first)) / 4, 1.0)
    assert len(squareform(distances)) == count
    found = average_linkage(count, first[near], second[near], distances[near])
    np.testing.assert_array_equal(found, linkage(distances, "average"))


@pytest.mark.parametrize("scale", [0, 1, 20])
def test_nodes_and_edges_are_tiatoolboxs(scale):
    from tiatoolbox.tools.graph import SlideGraphConstructor

    points, features = patches(700, seed=scale)
    expected = SlideGraphConstructor.build(
        points, features * scale, lambda_d=0.001, feature_range_thresh=None
    )
    for name, values in build(points, features * scale).items():
        np.testing.assert_allclose(values, expected[name])


def test_the_default_settings_are_the_papers_pixels():
    graph = graph_from_nuclei(nuclei())
    expected = build(graph.patch_boxes[:, :2] * 4 + 256, graph.patch_features.astype(float))
    np.testing.assert_array_equal(graph.coordinates * 4, expected["coordinates"])
    np.testing.assert_array_equal(graph.edges, expected["edge_index"])


def test_a_patch_counts_and_measures_its_nuclei():
    table = {"x": [1, 2, 3, 200], "y": [1] * 4, "type": ["small", "large", "large", "medium"]}
    graph = graph_from_nuclei(table | {"area": [10, 50, 60, 30]})
    np.testing.assert_allclose(graph.patch_features[0], [1, 0, 2, 40, 0, 0, 0, 21.602], atol=1e-3)
    np.testing.assert_allclose(graph.features, graph.patch_features.mean(axis=0)[None])
    assert graph.patch_boxes.tolist() == [[0, 0, 128, 128], [128, 0, 256, 128]]
    assert graph.layout != graph_from_nuclei(table).layout


@pytest.mark.parametrize(
    ("xs", "edges"), [([0], 0), ([0, 700], 1), ([0, 3000], 0), ([0, 2100, 700, 1400], 3)]
)
def test_too_few_or_collinear_nodes_make_a_path(xs, edges):
    graph = graph_from_nuclei({"x": xs, "y": [0] * len(xs), "type": [0] * len(xs)})
    assert (len(graph), graph.edges.shape) == (len(xs), (2, 2 * edges))
    assert np.isfinite(summarise([graph, graph])).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"type": "tumour"}, "unknown type"), ({"x": np.nan}, "x must be"), ({"y": -1}, "y must be")],
)
def test_a_bad_table_is_refused(change, message):
    with pytest.raises(MmsubError, match=message):
        graph_from_nuclei(nuclei(count=5).assign(**change))


def test_the_summary_sees_arrangement():
    likeness = summary_names(GraphSettings()).index("small nuclei: likeness of neighbours")
    halves = graph_from_nuclei(nuclei(lambda x, y: x > 3000))
    squares = graph_from_nuclei(nuclei(lambda x, y: (x // 500 + y // 500) % 2))
    assert summarise([halves])[likeness] > 0.8
    assert summarise([squares])[likeness] < 0.3


def test_ready_graph_files_are_a_modality(tmp_path, read):
    modality = DEFAULTS.modalities["graph"]
    graph = graph_from_nuclei(nuclei(), modality)
    graph.save(tmp_path / "p1.h5")
    replace(graph, edges=graph.edges + 1).save(tmp_path / "p2.h5")
    cohort = read({"graph": {"graphs": tmp_path}}, DEFAULTS)
    inputs, (lowest, highest) = cohort.inputs["graph"], modality.feature_ranges().T
    assert ((lowest <= inputs.features) & (inputs.features <= highest)).all()
    np.testing.assert_array_equal(inputs.details[0].load()[0].edges, graph.edges)
    assert "do not fit" in cohort.reasons["P2"]["graph"]
    with pytest.raises(MmsubError, match="patch_microns is 128"):
        read({"graph": {"graphs": tmp_path}})


def test_a_newer_graph_file_is_refused(tmp_path):
    graph_from_nuclei(nuclei(count=9)).save(tmp_path / "p1.h5")
    with h5py.File(tmp_path / "p1.h5", "r+") as file:
        file.attrs["mmsub_format_version"] = 2
    with pytest.raises(MmsubError, match="Upgrade"):
        SlideGraph.load(tmp_path / "p1.h5")
