"""The private recipe, with its noise seeded."""

from dataclasses import replace

import numpy as np
import pytest

from mmsub.assessment.binormal import CUTS, fit_curves
from mmsub.assessment.calibration import ALL_NAME
from mmsub.learning.base import model_of
from mmsub.learning.scaling import standardise
from tests.support import make_cohort, make_study, run, with_features

PRIVATE = make_study(**{"privacy.epsilon": 8})


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr("mmsub.privacy.mechanism.Draws.normal", lambda _, n: random.normal(size=n))


def accuracy(model, cohort):
    return (model.probabilities(model.outputs(cohort)).argmax(axis=1) == cohort.labels).mean()


def test_a_small_study_comes_near_the_exact_one_in_few_rounds():
    known, fresh = make_cohort(250, sites=3), make_cohort(3000, seed=1)
    private = run(PRIVATE, known)
    assert private.record["rounds"] <= 20
    assert accuracy(private.model, fresh) > accuracy(run(make_study(), known).model, fresh) - 0.04
    assert private.record["in_sample"] and "in-sample" in private.model.card


def test_loose_and_uneven_ranges_still_give_z_scores():
    spreads = np.array([0.15, 0.6] * 4)
    cohort = with_features(make_cohort(2000, sites=1), "x", lambda values: 3 + values * spreads)
    scores = standardise(run(PRIVATE, cohort).model.modalities["x"], cohort.inputs["x"].features)
    assert abs(scores.mean(axis=0)).max() < 0.25
    assert scores.std(axis=0).min() > 0.4 and scores.std(axis=0).max() < 1.7


def test_on_average_the_own_pull_is_what_leaving_the_patient_out_changes(monkeypatch):
    monkeypatch.setattr("mmsub.privacy.mechanism.Draws.normal", lambda _, size: np.zeros(size))
    study = make_study(["x"], **{"privacy.epsilon": 8})
    cohort = make_cohort(200, {"x": 60}, sites=1, absent=0)
    inputs, linear = cohort.inputs["x"], model_of(study, "x")
    held_out = run(study, cohort).models["x"].held_out
    logits, moved = linear.logits(held_out, inputs, study), []
    for row in range(12):
        without = run(study, cohort.select(np.arange(200) != row)).model.modalities["x"]
        moved.append(logits[row] - linear.logits(without, inputs, study)[row])
    moved = np.array(moved) - np.mean(moved, axis=1, keepdims=True)
    estimated = linear.own_pull(held_out, inputs, cohort.labels)[:12]
    own = np.arange(12), cohort.labels[:12]
    assert estimated[own].mean() == pytest.approx(moved[own].mean(), rel=0.3)


def test_the_reported_accuracy_does_not_count_what_was_learned_by_heart():
    widths, found = {"x": 150, "y": 150}, []
    for seed in range(4):
        known = make_cohort(250, widths, sites=1, seed=seed)
        known = replace(known, labels=np.random.default_rng(seed).integers(3, size=250))
        outcome = run(PRIVATE, known)
        found.append(
            [outcome.record["metrics"][ALL_NAME]["accuracy"], accuracy(outcome.model, known)]
        )
    reported, by_heart = np.mean(found, axis=0)
    assert by_heart > 0.5 and reported == pytest.approx(1 / 3, abs=0.06)


def test_figures_that_the_noise_hides_are_left_out():
    small = run(make_study(**{"privacy.epsilon": 2}), make_cohort(250, sites=3))
    found = small.record["metrics"][ALL_NAME]
    assert found["confusion"] is None and found["recall"]["c"] is None
    assert found["accuracy"] and "too noisy" in small.model.card
    found = run(PRIVATE, make_cohort(3000, sites=3)).record["metrics"][ALL_NAME]
    assert found["confusion"] and found["macro_auc"] and None not in found["recall"].values()


@pytest.mark.parametrize(("patients", "deviation", "slack"), [(5000, 3, 0.01), (50, 3, 0.04)])
def test_a_threshold_from_a_noisy_histogram_keeps_the_coverage(patients, deviation, slack):
    random, covered = np.random.default_rng(0), []
    for _ in range(30):
        scores = random.normal(0.5, 1.4, patients)
        counts = np.bincount(np.searchsorted(CUTS, scores), minlength=len(CUTS) + 1)
        noisy = counts + deviation * random.normal(size=len(counts))
        curves = fit_curves(noisy, deviation=deviation, patients=patients, share=0.2, sharpness=1)
        covered.append((random.normal(0.5, 1.4, 5000) >= curves.quantile(0.1)).mean())
    assert np.mean(covered) == pytest.approx(0.9, abs=slack)
