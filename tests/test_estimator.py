import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import mmsub


def test_it_is_the_model_that_a_federation_trains(demo, synthetic_files):
    study, cohort, outcome = demo
    X, y = mmsub.read_features(*synthetic_files)
    fitted = pickle.loads(pickle.dumps(clone(mmsub.SubtypeClassifier(study)).fit(X, y)))
    expected = outcome.model.probabilities(outcome.model.outputs(cohort))
    order = [study.classes.index(name) for name in fitted.classes_]
    assert fitted.predict_proba(X) == pytest.approx(expected[:, order], abs=0.005)
    assert fitted.predict_proba(X[:1] * np.nan)[0] == pytest.approx(
        y.value_counts(True).sort_index()
    )


def test_it_cross_validates_in_a_pipeline_with_missing_modalities():
    X, y = load_iris(return_X_y=True)
    X[::5, :2] = np.nan
    classifier = mmsub.SubtypeClassifier(modalities={"sepal": [0, 1], "petal": [2, 3]})
    scores = cross_val_score(make_pipeline(StandardScaler(), classifier), X, y + 7, cv=3)
    assert scores.mean() > 0.9


def test_it_keeps_scikit_learns_conventions():
    check_estimator(mmsub.SubtypeClassifier(), on_skip=None)


def test_it_refuses_a_study_that_it_cannot_follow():
    X, y = load_iris(return_X_y=True)
    study = {"classes": [0, 1, 2], "modalities": {"features": {"kind": "table", "range": [0, 9]}}}
    with pytest.raises(mmsub.MmsubError, match="adds no noise"):
        mmsub.SubtypeClassifier(study | {"privacy": {"epsilon": 8}}).fit(X, y)
    with pytest.raises(mmsub.MmsubError, match="has the classes"):
        mmsub.SubtypeClassifier(study).fit(X, y + 1)
