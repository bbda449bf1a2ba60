from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import PNAConv, global_mean_pool

from mmsub.assessment.metrics import score
from mmsub.federation.site import Site
from mmsub.models.pna.nodes import NodeMoments
from mmsub.networks.torch.weights import restore
from mmsub.slides.graph_building import graph_from_nuclei
from tests.models.maps import cohort_of, draw_patients, pna_study
from tests.models.nucleus_maps import rewired
from tests.support import fused_probabilities, run, run_recording_totals

BRIEF = {"rounds": 2, "patience": None}


def without_edges(graph):
    return replace(graph, edges=np.empty((2, 0), np.int64))


@pytest.mark.parametrize(("rewire", "low", "high"), [(False, 0.9, 1), (True, 0, 0.65)])
def test_the_arrangement_of_regions_is_learnt_from_the_edges_alone(tmp_path, rewire, low, high):
    patients, generator = draw_patients(300, seed=0), np.random.default_rng(0)
    if rewire:
        patients = [(label, [rewired(graph, generator)]) for label, (graph,) in patients]
    training = cohort_of(tmp_path / "training", patients[:180])
    unseen = cohort_of(tmp_path / "unseen", patients[180:])
    study = pna_study({"rounds": 10})
    probabilities = fused_probabilities(run(study, training).model, unseen)
    auc = score(unseen.labels, probabilities, study.classes)["macro_auc"]
    print(f"macro-AUC {auc:.3f}")
    assert low <= auc <= high


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Patient 0 has two slides, patient 1 no edges, and the last, alone at a site, one node."""
    patients = draw_patients(80, seed=1, side=4)
    patients[0][1].append(patients[4][1][0])
    patients[1][1][0] = without_edges(patients[1][1][0])
    patients[-1][1][0] = graph_from_nuclei({"x": [5], "y": [5], "type": [0], "area": [20]})
    sites = [number % 3 for number in range(79)] + [3]
    cohort = cohort_of(tmp_path_factory.mktemp("odd"), patients, sites)
    study = pna_study({**BRIEF, "normalisation": "batch"}, seed=1)
    assert Site("", study, cohort).members("training")[-1]
    outcome, seen = run_recording_totals(study, cohort)
    return study, cohort, outcome.model.modalities["graph"], seen


def test_node_scores_average_to_the_logits_and_ignore_other_slides_and_patients(odd):
    study, cohort, fitted, _ = odd
    network, inputs = study.modalities["graph"].model, cohort.inputs["graph"]
    scores, logits = (
        network.patch_scores(fitted, inputs, study),
        network.logits(fitted, inputs, study),
    )
    assert np.isfinite(logits).all()
    np.testing.assert_allclose([own.mean(axis=0) for own in scores], logits, atol=1e-5)
    first, _ = inputs.details[0].load()
    np.testing.assert_allclose(scores[0][len(first) :], scores[4], atol=1e-5)
    (alone,) = network.patch_scores(fitted, inputs.take(np.array([79])), study)
    assert alone.shape == (1, 4)
    np.testing.assert_allclose(alone, scores[-1], atol=1e-5)


@torch.no_grad()
def test_the_logits_are_the_sum_of_each_layers_classifier(odd):
    study, cohort, fitted, _ = odd
    network, inputs = study.modalities["graph"].model, cohort.inputs["graph"].take(np.array([2]))
    module = restore(network.examples(fitted, inputs, study), fitted["weights"]).eval()
    (graph,) = inputs.details[0].load()
    scaled = (np.log1p(graph.features)[:, fitted["kept"]] - fitted["mean"]) / fitted["scale"]
    layers = [module.linear(module.input(torch.tensor(scaled).float())).relu()]
    for convolution in module.convolutions:
        layers.append(convolution(layers[-1], torch.tensor(graph.edges)).relu())
    pooled = [global_mean_pool(nodes, None) for nodes in layers]
    assert [layer.shape[1] for layer in pooled] == [32, 16, 8]
    expected = sum(
        classify(layer) for classify, layer in zip(module.classifiers, pooled, strict=True)
    )
    np.testing.assert_allclose(network.logits(fitted, inputs, study), expected, atol=1e-5)
    np.testing.assert_allclose(network.represent(fitted, inputs, study), pooled[-1], atol=1e-5)


def test_the_shared_histogram_is_the_pooled_one_with_rare_degrees_merged(odd):
    _, cohort, fitted, seen = odd
    shares = np.zeros((len(cohort), 9))
    for own, details in zip(shares, cohort.inputs["graph"].details, strict=True):
        graphs = [Data(edge_index=torch.tensor(g.edges), num_nodes=len(g)) for g in details.load()]
        counts = PNAConv.get_degree_histogram(graphs).numpy()
        own[: len(counts)] = counts / counts.sum()
    holders = (shares > 0).sum(axis=0)
    assert 0 < holders[0] < 10 <= holders[1:7].min()
    expected = shares.sum(axis=0)
    expected[:2] = 0, expected[:2].sum()
    (total,) = [total for question, total in seen if isinstance(question, NodeMoments)]
    np.testing.assert_allclose(total["degrees"], expected, atol=1e-5)
    np.testing.assert_allclose(
        fitted["degrees"] / fitted["degrees"].sum(), expected / 80, atol=1e-4
    )


def test_a_study_with_no_edges_at_all_trains_and_drops_a_feature_that_few_patients_have(tmp_path):
    patients = [(label, [without_edges(g)]) for label, (g,) in draw_patients(80, seed=2, side=3)]
    patients[0][1][0].features[:, 4] = 2
    cohort = cohort_of(tmp_path, patients)
    model = run(pna_study(BRIEF), cohort).model
    assert model.modalities["graph"]["kept"].tolist() == [0, 1, 2, 3, 7]
    assert np.isfinite(fused_probabilities(model, cohort)).all()
