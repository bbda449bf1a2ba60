import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from mmsub._util.arrays import softmax
from mmsub.assessment.exact import conformal_thresholds
from mmsub.assessment.histograms import histograms_of, metrics_of
from mmsub.assessment.metrics import bootstrap, interval, score

CLASSES = ["a", "b", "c", "d"]


def draw(patients, strength, seed):
    """Labels, and the calibrated probabilities that they were drawn from."""
    generator = np.random.default_rng(seed)
    logits = strength * generator.normal(size=(patients, 4)) + (1, 0, 0, -0.5)
    return (logits + generator.gumbel(size=logits.shape)).argmax(axis=1), softmax(logits)


@given(st.integers(300, 2000), st.floats(0.5, 4), st.integers(0, 1000))
def test_figures_from_two_sites_totals_are_scikit_learns(patients, strength, seed):
    labels, probabilities = draw(patients, strength, seed)
    one, other = (
        histograms_of(labels[rows], probabilities[rows]) for rows in (slice(7), slice(7, None))
    )
    found = metrics_of({name: one[name] + other[name] for name in one}, CLASSES)
    calls = probabilities.argmax(axis=1)
    expected = metrics.roc_auc_score(labels, probabilities, multi_class="ovr")
    assert found["macro_auc"] == pytest.approx(expected, abs=0.002)
    assert found["log_loss"] == pytest.approx(metrics.log_loss(labels, probabilities))
    assert found["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, calls)
    )
    assert found["confusion"] == metrics.confusion_matrix(labels, calls).tolist()


def test_the_macro_aucs_interval_is_not_much_wider_than_the_bootstraps():
    labels, probabilities = draw(800, 1.5, seed=0)
    found = score(labels, probabilities, CLASSES)["intervals"]
    expected = {name: interval(draws) for name, draws in bootstrap(labels, probabilities).items()}
    assert found["accuracy"] == pytest.approx(expected["accuracy"], abs=0.005)
    assert 1 <= np.ptp(found["macro_auc"]) / np.ptp(expected["macro_auc"]) < 1.5


def test_a_few_patients_in_perfect_order_leave_the_auc_in_doubt():
    labels = np.array([0, 0, 1, 1, 1])
    found = metrics_of(histograms_of(labels, np.eye(2)[labels]), ["a", "b"])
    assert found["macro_auc"] == 1 and found["intervals"]["macro_auc"][0] < 0.7


def test_calibration_error_sees_overconfidence():
    labels, probabilities = draw(5000, 1.5, seed=0)
    bold = softmax(3 * np.log(probabilities))
    errors = [
        metrics_of(histograms_of(labels, p), CLASSES)["calibration_error"]
        for p in (probabilities, bold)
    ]
    assert errors[0] < 0.025
    gap = bold.max(axis=1).mean() - (bold.argmax(axis=1) == labels).mean()
    assert errors[1] == pytest.approx(gap, abs=0.005)


def test_thresholds_cover_each_class_of_new_patients():
    labels, probabilities = draw(20_000, 1.5, seed=1000)
    covered = []
    for seed in range(100):
        thresholds = conformal_thresholds(histograms_of(*draw(400, 1.5, seed))["positives"], 0.9)
        inside = probabilities[np.arange(len(labels)), labels] >= thresholds[labels]
        covered.append(np.bincount(labels, inside) / np.bincount(labels))
    assert np.mean(covered, axis=0) == pytest.approx(0.9, abs=0.015)


def test_a_class_too_small_to_calibrate_is_in_every_set():
    labels = np.repeat([0, 1], [8, 9])
    thresholds = conformal_thresholds(
        histograms_of(labels, np.full((17, 2), 0.5))["positives"], 0.9
    )
    assert thresholds[0] == 0 and thresholds[1] == pytest.approx(0.5, abs=0.01)
