from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

from mmsub.data.cohort import inner_folds
from mmsub.learning.base import compute_outputs
from tests.support import fused_probabilities, make_cohort, make_study, run, run_recording_totals


@pytest.mark.parametrize("bias", [True, False])
def test_the_weights_minimise_equation_1_on_out_of_fold_logits(bias):
    study, cohort = make_study(**{"fusion.bias": bias}), make_cohort(400)
    outcome = run(study, cohort)
    held_out = {name: model.held_out for name, model in outcome.models.items()}
    outputs = compute_outputs(study, held_out, cohort, folds=inner_folds(cohort.patients, study))
    logits = outputs.logits - bias * outputs.log_priors
    logits = (logits - logits.mean(axis=2, keepdims=True)) * outputs.present[..., None]
    prior = np.log(np.bincount(cohort.labels) + 0.5)

    def optimum(logits, labels, anchor, pull):
        def loss(flat):
            weights = flat.reshape(3, 3)
            fused = log_softmax((weights[:2] * logits).sum(axis=1) + bias * weights[2], axis=1)
            return (
                pull * ((weights - anchor) ** 2).sum() / 2 - fused[range(len(labels)), labels].sum()
            )

        return minimize(loss, anchor.ravel()).x.reshape(3, 3)

    start = np.vstack([np.full((2, 3), 0.5**0.5), bias * (prior - prior.mean())])
    shared = optimum(logits, cohort.labels, start, study.fusion.penalty)
    has_x = outputs.present[:, 0]
    x_alone = optimum(logits[has_x] * [[1], [0]], cohort.labels[has_x], shared, study.fusion.shrink)
    fusion = outcome.model.fusion
    assert fusion["combinations"].tolist() == [0, 1, 2, 3]
    assert fusion["weights"][0] == pytest.approx(shared, abs=2e-3)
    assert fusion["weights"][1] == pytest.approx(x_alone, abs=2e-3)


def test_a_contrast_adds_each_modalitys_difference_to_its_two_classes():
    cohort = make_cohort(900, absent=0)
    study = make_study(**{"fusion.contrasts": [["a", "b"]]})
    model = run(study, cohort).model
    outputs = model.outputs(cohort)
    own = model.fusion["combinations"].tolist().index(3)
    weights, contrasts = model.fusion["weights"][own], model.fusion["contrasts"][own]
    logits = outputs.logits - outputs.log_priors
    expected = (weights[:2] * (logits - logits.mean(axis=2, keepdims=True))).sum(axis=1) + weights[
        2
    ]
    half_difference = (logits[..., 0] - logits[..., 1]) / 2
    expected[:, :2] += half_difference @ contrasts[:, :2] * [1, -1]
    assert np.abs(contrasts[:, :2]).min() > 1e-4
    assert study.fusion.logits(model.fusion, outputs, study) == pytest.approx(expected)


def test_a_combination_that_no_site_holds_is_fused():
    study, whole = make_study(), make_cohort(600, absent=0, sites=2)
    first = np.array(whole.sites) == "site0"
    apart = {
        "x": whole.inputs["x"].take(np.flatnonzero(first)),
        "y": whole.inputs["y"].take(np.flatnonzero(~first)),
    }
    model = run(study, replace(whole, inputs=apart)).model
    assert 3 not in model.fusion["combinations"]

    def accuracy(modalities):
        cohort = whole.select(np.ones(len(whole), dtype=bool), modalities)
        return (fused_probabilities(model, cohort).argmax(axis=1) == whole.labels).mean()

    assert accuracy(["x", "y"]) > max(accuracy(["x"]), accuracy(["y"])) + 0.03


def test_a_combination_that_all_but_a_few_have_gets_no_totals_of_its_own():
    study, cohort = make_study(), make_cohort(absent=0)
    all_but_two = cohort.inputs["y"].take(np.arange(2, len(cohort)))
    model = run(study, replace(cohort, inputs={**cohort.inputs, "y": all_but_two})).model
    assert model.fusion["combinations"].tolist() == [0, 1, 2]


def with_holders(cohort, **rows):
    inputs = {name: cohort.inputs[name].take(np.array(own)) for name, own in rows.items()}
    return replace(cohort, inputs=inputs)


def test_the_one_patient_with_only_a_modality_cannot_be_subtracted_out():
    cohort = with_holders(make_cohort(absent=0), x=range(210), y=range(1, 240))
    assert 3 not in run(make_study(), cohort).model.fusion["combinations"]


def test_products_of_a_pair_that_one_patient_has_are_not_sent():
    cohort = with_holders(make_cohort(absent=0), x=range(121), y=range(120, 240))
    _, seen = run_recording_totals(make_study(), cohort)
    hessians = [total["hessian"][0] for _, total in seen if "hessian" in total]
    assert hessians and not any(hessian[:3, 3:6].any() for hessian in hessians)
