from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize

from mmsub._util.arrays import softmax
from mmsub._util.errors import MmsubError
from mmsub.assessment.metrics import score
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.site import Site
from mmsub.learning.base import held_out_at
from mmsub.learning.outputs import Outputs
from mmsub.trained.model_folder import load_model
from tests.support import fused_probabilities, make_cohort, make_study, run, run_recording_totals

COHORT = make_cohort(400)
NETWORK = {"learning_rate": 0.01, "rounds": 4}
FUSIONS = [
    {"kind": "simple_ensemble"},
    {"kind": "max_model"},
    {"kind": "weighted_ensemble"},
    {"kind": "meta_learner", **NETWORK},
    {"kind": "intermediate", **NETWORK},
    {"kind": "transformer", "layers": 1, "width": 16, "heads": 2, **NETWORK},
]


def uneven(cohort):
    """One site holds no `y` at all."""
    keeps = np.array(cohort.sites)[cohort.rows["y"]] != "site0"
    cohort = replace(
        cohort, inputs={**cohort.inputs, "y": cohort.inputs["y"].take(np.flatnonzero(keeps))}
    )
    return cohort.select(cohort.present(["x", "y"]).any(axis=1))


@pytest.mark.parametrize("fusion", FUSIONS, ids=lambda fusion: fusion["kind"])
def test_each_fusion_trains_across_uneven_sites_and_ignores_what_is_absent(fusion, tmp_path):
    run(make_study(fusion=fusion), uneven(COHORT)).model.save(tmp_path / "model")
    model, fresh = load_model(tmp_path), make_cohort(400, absent=0, seed=1)
    both = score(fresh.labels, fused_probabilities(model, fresh), "abc")["macro_auc"]
    only_x = fresh.select(np.ones(len(fresh), bool), ["x"])
    probabilities = fused_probabilities(model, only_x)
    assert both > score(fresh.labels, probabilities, "abc")["macro_auc"] > 0.7

    outputs = model.outputs(fresh)
    hidden = replace(outputs, present=outputs.present & [True, False])
    np.testing.assert_allclose(softmax(model.logits(hidden)), probabilities, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("simple_ensemble", [0.4, 0.25, 0.35]), ("max_model", [7 / 16, 3 / 16, 6 / 16])],
)
def test_fixed_rules_follow_their_definitions(kind, expected):
    logits = np.log([[[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]]) + np.array([[3], [-2]])
    outputs = Outputs(("x", "y"), np.ones((1, 2), bool), logits, np.zeros((2, 3)), {})
    study = make_study(fusion=kind)
    np.testing.assert_allclose(
        softmax(study.fusion.logits(ArrayBundle({}), outputs, study))[0], expected
    )


def test_the_weighted_ensemble_reaches_the_pooled_optimum():
    cohort, study = make_cohort(400), make_study(fusion="weighted_ensemble")
    cohort.inputs["y"].features[:] = np.random.default_rng(0).permutation(
        cohort.inputs["y"].features
    )
    outcome = run(study, cohort)
    held_out = held_out_at(
        Site("", study, cohort), {n: m.held_out for n, m in outcome.models.items()}
    )
    right = softmax(held_out.outputs.logits)[np.arange(len(cohort)), :, held_out.labels]

    def loss(log_weights):
        weights = np.exp(log_weights) * held_out.outputs.present
        return (
            -np.log((weights * right).sum(1) / weights.sum(1)).sum() + log_weights @ log_weights / 2
        )

    ours = outcome.model.fusion["log_weights"]
    np.testing.assert_allclose(ours, minimize(loss, np.zeros(2)).x, atol=0.02)
    assert ours[0] > ours[1] + 1


def test_the_weighted_ensemble_asks_nothing_where_few_patients_have_two_modalities():
    cohort = make_cohort(absent=0)
    x, y = cohort.inputs["x"].take(np.arange(125)), cohort.inputs["y"].take(np.arange(120, 240))
    study = make_study(fusion="weighted_ensemble")
    outcome, seen = run_recording_totals(study, replace(cohort, inputs={"x": x, "y": y}))
    assert "EnsembleGradients" not in {type(question).__name__ for question, _ in seen}
    assert not outcome.model.fusion["log_weights"].any()


def test_a_network_refuses_a_modality_that_few_held_out_patients_have():
    cohort = make_cohort(absent=0)
    cohort = replace(cohort, inputs={**cohort.inputs, "y": cohort.inputs["y"].take(np.arange(25))})
    study = make_study(
        fusion="meta_learner", **{"modalities.x.model": {"kind": "mlp", "rounds": 1}}
    )
    with pytest.raises(MmsubError, match="held-out patients have y"):
        run(study, cohort)


def test_the_transformer_has_the_size_of_the_paper():
    study = make_study(fusion="transformer")
    module = study.fusion.build(ArrayBundle({"widths": [8, 5]}), None, study, starting=False)
    attention = module.layers[0].self_attn
    assert (len(module.layers), attention.embed_dim, attention.num_heads) == (6, 512, 8)
