import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from sklearn.impute import KNNImputer

from mmsub.assessment.metrics import score
from mmsub.federation.site import Site
from mmsub.learning.scaling import standardise
from mmsub.modalities.cnv import Cnv
from mmsub.modalities.cnv.genes import UNMEASURED
from mmsub.networks.questions import TrainedWeights
from mmsub.networks.torch.layers import Classifier
from mmsub.trained.model_folder import load_model
from tests.support import (
    fused_probabilities,
    make_cohort,
    make_study,
    run,
    run_recording_totals,
    with_features,
)


def with_gaps(features):
    draws = np.random.default_rng(1).random(features.shape)
    features[draws < [0.2, 0.2, 0, 0, 0.7, 0.85]] = np.nan
    return features


GAPPY = with_features(make_cohort(widths={"x": 6}, absent=0), "x", with_gaps)
STUDY = make_study(["x"], **{"modalities.x.model": {"kind": "mlp", "rounds": 2}})


@pytest.fixture(scope="module")
def recorded():
    return run_recording_totals(STUDY, GAPPY)


def test_features_missing_for_over_three_quarters_are_dropped(recorded):
    assert recorded[0].model.modalities["x"]["kept"].tolist() == [0, 1, 2, 3, 4]


def test_neighbours_are_the_training_patients_of_the_same_site(recorded):
    task = next(q.task for q, _ in recorded[1] if isinstance(q, TrainedWeights))
    site = Site("site0", STUDY, GAPPY.select(np.array(GAPPY.sites) == "site0"))
    scores = standardise(task.setup, site.inputs("x").features[site.members("training")])
    (filled,) = task.examples(site)["training"].batcher(np.arange(len(scores)))
    np.testing.assert_allclose(filled, KNNImputer(n_neighbors=5).fit_transform(scores), atol=1e-6)


def test_a_saved_model_predicts_each_patient_without_the_others(recorded, tmp_path):
    recorded[0].model.save(tmp_path / "model")
    model, together = load_model(tmp_path), fused_probabilities(recorded[0].model, GAPPY)
    for row in range(6):
        alone = fused_probabilities(model, GAPPY.select(np.arange(len(GAPPY)) == row))
        np.testing.assert_allclose(alone[0], together[row], atol=1e-6)


def test_integrated_gradients_add_up_to_the_change_in_the_logit(recorded):
    fitted, model = recorded[0].model.modalities["x"], STUDY.modalities["x"].model
    inputs = GAPPY.inputs["x"].take(np.arange(5))
    module, scores, names = model.differentiable(fitted, inputs, STUDY)
    assert names == ["x0", "x1", "x2", "x3", "x4"]
    parts = IntegratedGradients(module).attribute(scores, target=1, n_steps=300)
    change = model.logits(fitted, inputs, STUDY)[:, 1] - module(0 * scores)[:, 1].detach().numpy()
    np.testing.assert_allclose(parts.sum(dim=1).detach(), change, atol=2e-3)


def test_the_snn_fits_the_genes_that_nobody_lacks(synthetic):
    model = {"kind": "snn", "hidden": [32], "rounds": 5, "learning_rate": 3e-4, "patience": None}
    study, cohort = synthetic("cnv", model)
    calls = [row.copy() for row in cohort.inputs["cnv"].details]
    calls[7][Cnv.gene_symbols().index("MYC")] = UNMEASURED
    cohort = replace(cohort, inputs={"cnv": replace(cohort.inputs["cnv"], details=calls)})
    trained = run(study, cohort).model
    _, scores, names = study.modalities["cnv"].model.differentiable(
        trained.modalities["cnv"], cohort.inputs["cnv"], study
    )
    assert "ERBB2" in names and "MYC" not in names and len(names) > 15_000
    np.testing.assert_allclose(scores.std(dim=0, correction=0), 1, atol=1e-3)
    # The synthetic signal lies mostly in a few genes, so this checks the fit and not new patients.
    probabilities = fused_probabilities(trained, cohort)
    assert score(cohort.labels, probabilities, study.classes)["macro_auc"] > 0.8


def test_the_snn_normalises_itself():
    torch.manual_seed(0)
    network = Classifier(200, [200] * 12, 2, dropout=0.1, self_normalising=True)
    deepest = network.represent(torch.randn(500, 200)).detach()
    assert abs(deepest.mean()) < 0.1 and abs(deepest.std() - 1) < 0.1


def test_naming_a_network_in_a_study_does_not_import_torch():
    code = """
import sys
from mmsub.fusion import Fusion
from mmsub.models import Model
from mmsub.study import load_study
load_study("paper")
for kind in ("text", "attention"):
    Model.find(kind)
for kind in ("transformer", "intermediate", "weighted_ensemble"):
    Fusion.find(kind)
assert not {"torch", "sklearn", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
