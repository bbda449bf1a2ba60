"""The sites choose a wide table's features together, inside the training folds."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chi2, false_discovery_control
from sklearn.linear_model import LogisticRegression

from mmsub.models.linear.solver import strongest_features
from tests.support import fused_probabilities, make_cohort, make_study, run, with_features

STUDY = make_study(["x"], **{"modalities.x.max_features": 50})


def wide_cohort(patients, seed, *, signal=1.0):
    cohort = make_cohort(patients, {"x": 3000}, seed=seed)
    noise = np.random.default_rng(seed + 100).normal(size=(patients, 3000))
    noise[:, :12] += signal * np.tile(np.eye(3)[cohort.labels], 4)
    return with_features(cohort, "x", lambda _: noise)


def chosen(model):
    fitted = model.modalities["x"]
    return fitted["kept"][fitted["weights"][:-1].any(axis=1)]


def test_the_model_is_the_pooled_optimum_on_the_features_that_matter():
    cohort = wide_cohort(300, 0)
    model = run(STUDY, cohort).model
    columns, fitted = chosen(model), model.modalities["x"]
    assert set(range(12)) <= set(columns) and len(columns) < 25
    np.testing.assert_array_equal(chosen(run(STUDY, replace(cohort, sites=None)).model), columns)

    rows = cohort.inputs["x"].features[:, columns]
    scores = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    peer = LogisticRegression(C=1 / fitted.meta["penalty"], tol=1e-8).fit(scores, cohort.labels)
    weights = fitted["weights"][:-1][np.isin(fitted["kept"], columns)]
    np.testing.assert_allclose(weights, peer.coef_.T, atol=2e-3)
    new = wide_cohort(300, 1)
    assert (fused_probabilities(model, new).argmax(axis=1) == new.labels).mean() > 0.8


def test_held_out_patients_have_no_say_in_the_choice():
    """Had they any, the best of 3,000 columns of noise would seem to beat the prior."""
    cohort = wide_cohort(150, 0, signal=0)
    shares = np.bincount(cohort.labels) / len(cohort)
    loss = run(STUDY, cohort).record["modalities"]["x"]["held_out_log_loss"]
    assert loss > -shares @ np.log(shares) - 0.01


@pytest.mark.parametrize("most", [20, 500])
def test_the_choice_controls_false_discoveries(most):
    statistics = np.random.default_rng(0).noncentral_chisquare(3, np.repeat([25, 1e-9], [60, 900]))
    passed = false_discovery_control(chi2.sf(statistics, 3)) <= 0.2
    found = strongest_features(statistics, 3, most)
    assert found.sum() == min(passed.sum(), most) and passed[found].all()
