import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from sklearn.metrics import log_loss

from mmsub._util.arrays import softmax
from mmsub.assessment.calibration import Calibration
from mmsub.assessment.private import PrivateTallies
from mmsub.federation.site import Site
from mmsub.jobs.train.stages import reused_digests, train
from mmsub.learning.base import held_out_at
from mmsub.trained.model_folder import load_model
from mmsub.trained.prediction import predict, prediction_table
from mmsub.trained.run_state import Earlier
from mmsub_simulation.hospitals import federate, open_gates
from tests.support import make_cohort, make_study, run, run_recording_totals, with_features

PRIVATE = make_study(**{"privacy.epsilon": 8})


def coverage(model, cohort, combination):
    outputs = model.outputs(cohort).only(combination)
    has = outputs.present.any(axis=1)
    sets = model.calibration.sets(model.logits(outputs), outputs.combinations)
    labels = cohort.labels[has]
    return np.bincount(labels, sets[has, labels]) / np.bincount(labels)


def test_the_temperature_is_the_one_with_the_least_loss():
    study, cohort = make_study(**{"fusion.kind": "simple_ensemble"}), make_cohort(1500, absent=0)
    outcome = run(study, cohort)
    held_out = {name: model.held_out for name, model in outcome.models.items()}
    found = held_out_at(Site("everyone", study, cohort), held_out)
    logits = outcome.model.logits(found.outputs)
    best = minimize_scalar(lambda k: log_loss(found.labels, softmax(k * logits)), bounds=(0.1, 9)).x
    assert best > 1.3
    assert outcome.model.calibration.sharpness[0] == pytest.approx(best, rel=0.02)


def test_the_spread_over_sites_changes_no_probability_and_no_set():
    cohort = make_cohort(sites=9)
    models = [run(make_study(), own).model for own in (cohort, replace(cohort, sites=None))]
    one, other = (prediction_table(model, cohort, model.outputs(cohort)) for model in models)
    assert (one.filter(like="p_") - other.filter(like="p_")).abs().max().max() < 0.002
    assert (one.prediction_set == other.prediction_set).all()


def test_sets_cover_every_class_even_in_combinations_without_thresholds_of_their_own():
    widths = dict.fromkeys("stuvwx", 3)
    model = run(make_study(tuple(widths)), make_cohort(900, widths, sites=2)).model
    fresh = make_cohort(3000, widths, absent=0, seed=1)
    assert len(model.calibration.combinations) == 32
    covered = np.array([coverage(model, fresh, number) for number in range(1, 64)])
    # About 100 patients set the rarest class's threshold, so its coverage varies by 3 points.
    assert np.quantile(covered, 0.05) > 0.85 and 0.88 < covered.mean() < 0.95


def test_few_modalities_get_careful_thresholds_and_the_call_is_always_in_the_set():
    thresholds = np.array([[0.4, 0.4], [0.1, 0.95]])
    calibration = Calibration(np.array([0, 1]), np.ones(2), thresholds, np.ones(2), 3)
    logits = np.log(np.tile([0.3, 0.7], (3, 1)))
    sets = calibration.sets(logits, np.array([0b001, 0b011, 0b111]))
    assert sets.tolist() == [[True, True], [True, True], [False, True]]


def test_a_close_call_is_uncertain_whatever_its_set_and_says_why():
    cohort = make_cohort(absent=0)
    model = run(make_study(), cohort).model
    outputs = model.outputs(cohort)

    def table(*thresholds):
        bold = Calibration(np.array([0]), np.ones(1), np.array([thresholds]), np.ones(1), 2)
        return prediction_table(replace(model, calibration=bold, references={}), cohort, outputs)

    found = table(1, 1, 1)
    second, first = np.sort(found.filter(regex="^p_"), axis=1)[:, -2:].T
    assert found.prediction_set.equals(found.predicted) and found.uncertain.sum() > 10
    assert found.uncertain.tolist() == (second >= first / 2).tolist()
    assert found.uncertain.equals(found.why_uncertain.str.startswith("About as likely"))
    sure = table(1, 1, 0).query("p_a > 0.9")
    assert len(sure) and sure.why_uncertain.str.contains("too few such patients.*: c").all()


def test_input_far_from_the_training_data_is_flagged():
    study = make_study(**{"modalities.y.model": {"kind": "mlp", "hidden": [4], "rounds": 2}})
    model, fresh = run(study, make_cohort()).model, make_cohort(absent=0, seed=1)
    for name in ("x", "y"):
        shift = 8 * (np.arange(len(fresh)) < 5)[:, None]
        odd = with_features(fresh, name, lambda features, shift=shift: features + shift)
        table = prediction_table(model, odd, model.outputs(odd))
        flags = table.unusual
        assert table.uncertain[:5].all() and table.why_uncertain[:5].str.contains("Unlike").all()
        assert (flags[:5] == name).all() and (flags[5:] != "").mean() < 0.02


def test_a_saved_model_predicts_the_same_without_heavy_imports(demo, synthetic_files, tmp_path):
    model = demo[2].model
    model.save(tmp_path / "model")
    table = predict(load_model(tmp_path / "model"), synthetic_files[1])
    assert table.equals(predict(model, synthetic_files[1]))
    sets = table.prediction_set.str.split("|")
    assert (sets.str[0] == table.predicted).all() and table.uncertain[sets.str.len() > 1].all()
    script = (
        "import sys; from mmsub import predict; predict(*sys.argv[1:]);"
        "assert not {'torch', 'sklearn', 'statsmodels', 'jinja2'} & sys.modules.keys()"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model", synthetic_files[1]], check=True
    )


@pytest.fixture(scope="module")
def private():
    cohort = make_cohort(2500)
    return cohort, *run_recording_totals(PRIVATE, cohort)


def test_the_private_assessment_is_one_release_whose_rows_need_no_clipping(private):
    cohort, outcome, seen = private
    (question,) = (question for question, _ in seen if isinstance(question, PrivateTallies))
    assert question.noise == outcome.training.noise["assessment"]
    site = Site("everyone", PRIVATE, cohort)
    rows = np.vstack([*question.rows(site, site.members("held_out"))])
    assert len(rows) == site.members("held_out").sum()
    assert 0.8 < np.linalg.norm(rows, axis=1).max() <= question.sensitivity()


def test_private_sets_and_figures_hold_for_new_patients(private):
    outcome, fresh = private[1], make_cohort(4000, seed=1)
    assert min(coverage(outcome.model, fresh, number).min() for number in (1, 2, 3)) > 0.75
    assert coverage(outcome.model, fresh, 3).mean() > 0.85
    calls = outcome.model.probabilities(outcome.model.outputs(fresh)).argmax(axis=1)
    reported = outcome.record["metrics"]["all available"]["accuracy"]
    assert reported == pytest.approx((calls == fresh.labels).mean(), abs=0.1)
    assert not outcome.assessment.sites and "noisy" in outcome.model.card


def test_the_card_adds_up_the_privacy_of_reused_models(private):
    cohort, first, _ = private
    assert "runs together" not in first.model.card

    def again(before, kept):
        earlier = Earlier({name: before.models[name] for name in kept}, before.model.layouts)
        gates = open_gates(PRIVATE, cohort, reused=reused_digests(earlier))
        return federate(gates, lambda f: train(f, earlier=earlier))

    second = again(first, ["x"])
    assert "2 runs together: at most ε = 16" in second.model.card
    assert "3 runs together: at most ε = 24" in again(second, ["x", "y"]).model.card


def test_a_fusion_that_learns_its_patients_by_heart_still_gets_honest_sets():
    widths = {"x": 60, "y": 60}
    fusion = {"kind": "intermediate", "rounds": 25, "learning_rate": 0.01}
    outcome = run(make_study(fusion=fusion), make_cohort(300, widths, sites=1))
    fresh = make_cohort(2000, widths, absent=0, seed=1)
    probabilities = outcome.model.probabilities(outcome.model.outputs(fresh))
    accuracy = (probabilities.argmax(axis=1) == fresh.labels).mean()
    assert outcome.record["metrics"]["all available"]["accuracy"] > accuracy + 0.15
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.1)
    assert coverage(outcome.model, fresh, 3).mean() > 0.83
    assert "by heart" in outcome.model.card
