from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from mmsub._util.arrays import softmax
from mmsub._util.errors import MmsubError
from mmsub.data.cohort import inner_folds, merge_small_folds
from tests.support import fused_probabilities, make_cohort, make_study, run, with_features


def reference(scores, labels, penalty):
    return LogisticRegression(C=1 / penalty, tol=1e-10, max_iter=5000).fit(scores, labels)


@pytest.mark.parametrize("width", [8, 300], ids=["with a Gram matrix", "too wide for one"])
def test_the_model_is_scikit_learns_pooled_fit(width):
    study, cohort = make_study(["x"]), make_cohort(widths={"x": width})
    fitted = run(study, cohort).model.modalities["x"]
    scores = StandardScaler().fit_transform(cohort.inputs["x"].features)
    expected = reference(scores, cohort.labels, fitted.meta["penalty"]).predict_proba(scores)
    found = softmax(study.modalities["x"].model.logits(fitted, cohort.inputs["x"], study))
    assert np.abs(found - expected).max() < 0.002
    assert ("precision" in fitted) == (width == 8)


@pytest.mark.parametrize("seed", range(3))
def test_the_penalty_and_held_out_logits_are_those_of_cross_validation(seed):
    study, cohort = make_study(["x"]), make_cohort(widths={"x": 30}, seed=seed)
    model, trained = study.modalities["x"].model, run(study, cohort).models["x"]
    scores = StandardScaler().fit_transform(cohort.inputs["x"].features)
    folds = inner_folds(cohort.patients, study)

    def out_of_fold(penalty):
        probabilities = np.zeros((len(cohort), 3))
        for test in (folds == fold for fold in range(study.inner_folds)):
            fit = reference(scores[~test], cohort.labels[~test], penalty)
            probabilities[test] = fit.predict_proba(scores[test])
        return probabilities

    chosen = out_of_fold(trained.final.meta["penalty"])
    best = min(log_loss(cohort.labels, out_of_fold(30 * penalty)) for penalty in model.penalties)
    assert log_loss(cohort.labels, chosen) < best + 0.003
    logits = model.held_out_logits(trained.held_out, cohort.inputs["x"], folds, study)
    assert np.abs(softmax(logits) - chosen).max() < 0.01


@pytest.mark.parametrize("spread", ["pooled", "by class", "one each and the rest", "many"])
def test_the_spread_over_sites_does_not_matter(spread):
    study, cohort = make_study(), make_cohort()
    sites = {
        "pooled": None,
        "by class": [str(label) for label in cohort.labels],
        "one each and the rest": [str(min(row, 5)) for row in range(len(cohort))],
        "many": [str(row % 23) for row in range(len(cohort))],
    }[spread]
    expected = fused_probabilities(run(study, cohort).model, cohort)
    found = fused_probabilities(run(study, replace(cohort, sites=sites)).model, cohort)
    assert np.abs(found - expected).max() < 1e-4


def test_units_from_millionths_to_billions_give_the_same_model():
    study, cohort = make_study(), make_cohort()
    rescaled = with_features(cohort, "x", lambda x: (x + 100) * np.logspace(-6, 7, 8))
    expected = fused_probabilities(run(study, cohort).model, cohort)
    assert np.abs(fused_probabilities(run(study, rescaled).model, rescaled) - expected).max() < 1e-3


def test_a_missing_value_is_filled_from_the_features_that_are_present():
    study, cohort = make_study(["x"]), make_cohort(600, {"x": 4})
    cohort = with_features(cohort, "x", lambda x: np.column_stack([x[:, :3], 10 + 2 * x[:, 0]]))
    gappy = with_features(cohort, "x", lambda x: np.where([True, False, False, False], np.nan, x))
    fitted, model = run(study, cohort).model.modalities["x"], study.modalities["x"].model
    whole = model.represent(fitted, cohort.inputs["x"], study)
    filled = model.represent(fitted, gappy.inputs["x"], study)
    assert np.corrcoef(whole[:, 0], filled[:, 0])[0, 1] > 0.99


def test_a_modality_whose_patients_lack_a_class_still_trains():
    study, cohort = make_study(), make_cohort(absent=0)
    without = cohort.inputs["y"].take(np.flatnonzero(cohort.labels != 2))
    cohort = replace(cohort, inputs={**cohort.inputs, "y": without})
    assert np.isfinite(fused_probabilities(run(study, cohort).model, cohort)).all()


def test_classes_that_separate_perfectly_converge():
    study, cohort = make_study(["x"]), make_cohort(widths={"x": 3})
    cohort = with_features(cohort, "x", lambda x: x / 100 + np.eye(3)[cohort.labels])
    predicted = fused_probabilities(run(study, cohort).model, cohort).argmax(axis=1)
    assert (predicted == cohort.labels).all()


def test_a_feature_with_one_value_for_all_but_a_few_is_dropped():
    def floor_for_all_but_one(features):
        features[1:, 4] = -9.9658
        return features

    cohort = with_features(make_cohort(), "x", floor_for_all_but_one)
    assert run(make_study(), cohort).model.modalities["x"]["kept"].tolist() == [0, 1, 2, 3, 5, 6, 7]


def test_small_folds_are_merged_until_they_reach_the_floor():
    assert merge_small_folds(np.array([4, 7, 12, 10, 3]), floor=10) == [(0, 1), (2,), (3, 4)]


def test_too_few_patients_for_two_folds_is_explained():
    with pytest.raises(MmsubError, match="too few for two inner folds"):
        run(make_study(["x"]), make_cohort(15, {"x": 3}))


def test_a_model_that_has_not_converged_is_not_shipped():
    with pytest.raises(MmsubError, match="did not converge"):
        run(make_study(**{"modalities.x.model.max_rounds": 2}), make_cohort())
