from dataclasses import replace

import numpy as np
import pytest
import torch

from mmsub._util.errors import MmsubError
from mmsub.assessment.metrics import score
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import PatientSum
from mmsub.federation.site import Site
from mmsub.jobs.train.plan import plan_privacy
from mmsub.jobs.train.stages import train
from mmsub.learning.scaling import public_scaling
from mmsub.networks.dpsgd import PatientGradients
from mmsub.networks.network import class_statistics
from mmsub.networks.questions import Task
from mmsub.networks.torch.gradients import patient_gradients
from mmsub.networks.torch.weights import flatten, restore
from mmsub.privacy.mechanism import clipped_sum
from mmsub.study import load_study
from mmsub_simulation.hospitals import federate, open_gates
from tests.networks.test_trainer import WithBatchNorm, study_of, study_with
from tests.support import fused_probabilities, make_cohort, make_study, run, run_recording_totals

CLIP = 0.5


def gradient_question(study, cohort):
    ((name, modality),) = study.modalities.items()
    counts = np.bincount(cohort.labels)
    scaling = public_scaling(modality.feature_ranges(), cohort.inputs[name].features.shape[1])
    arrays = class_statistics(counts)
    task = Task(
        modality=name, setup=ArrayBundle({**scaling.arrays, **arrays}), patients=len(cohort)
    )
    start = flatten(restore(task.examples(Site("", study, cohort))["all"], []))
    return PatientGradients(task=task, weights=(ArrayBundle({"values": 3 * start}),), clip=CLIP)


class HugeBag:
    def features(self):
        return np.random.default_rng(0).normal(size=(5000, 24)).astype(np.float32) * 1e6


@pytest.mark.parametrize(
    ("modality", "model"),
    [
        ("clinical", {"kind": "mlp", "imbalance": "oversample"}),
        ("image", {"kind": "attention"}),
        ("image", {"kind": "patches"}),
    ],
)
@pytest.mark.parametrize("extreme", [1e6, 1e38, np.nan])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_extreme_patient_moves_the_sum_by_at_most_the_sensitivity(
    synthetic, modality, model, extreme
):
    study, cohort = synthetic(modality, model)
    question = gradient_question(study, cohort)
    cohort = cohort.select(np.arange(len(cohort)) < 15)
    inputs = cohort.inputs[modality]
    features = np.vstack([np.full_like(inputs.features[:1], extreme), inputs.features[1:]])
    changed = replace(inputs, features=features, details=[HugeBag(), *inputs.details[1:]])
    with_extreme, without = (
        clipped_sum(question, Site("", study, own), np.ones(len(own), bool), batched=True)
        for own in (replace(cohort, inputs={modality: changed}), cohort.select(np.arange(15) > 0))
    )
    assert np.linalg.norm(without) > 0
    assert np.linalg.norm(with_extreme - without) <= question.sensitivity() * (1 + 1e-4)


def test_opacus_gives_each_patient_the_gradient_that_autograd_does(synthetic):
    study, cohort = synthetic("clinical", "mlp")
    question, rows = gradient_question(study, cohort), np.arange(3, 9)
    examples = question.task.examples(Site("", study, cohort))["all"]
    ((_, ours),) = patient_gradients(examples, question.chunks, rows)
    module = restore(examples, question.chunks).eval()
    for row, gradient in zip(rows, ours, strict=True):
        logits = module(torch.tensor(examples.batcher([row])[0]))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(examples.labels[[row]]))
        theirs = torch.cat(
            [g.ravel() for g in torch.autograd.grad(loss, list(module.parameters()))]
        )
        np.testing.assert_allclose(gradient, theirs, atol=1e-5)


def test_a_private_network_learns_from_nothing_but_its_planned_noisy_sums():
    study = study_with(hidden=[16], private_steps=25, private_learning_rate=0.05)
    study = study.model_copy(update={"privacy": study.privacy.model_copy(update={"epsilon": 8})})
    cohort = make_cohort(1500, {"x": 8}, absent=0)
    outcome, seen = run_recording_totals(study, cohort)
    assert all(isinstance(q, PatientSum) and q.noise for q, _ in seen if q.reads_patients)
    noises = [q.noise for q, _ in seen if isinstance(q, PatientGradients)]
    assert noises == [plan_privacy(study, ["x"])["modalities.x.gradients"]] * 25
    assert noises[0].group == "training"
    assert (
        score(cohort.labels, fused_probabilities(outcome.model, cohort), study.classes)["macro_auc"]
        > 0.72
    )


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"modalities.x.model": "snn"}, "too large for differential privacy"),
        (
            {"modalities.x.model": {"kind": "mlp", "candidates": {"dropout": [0, 0.5]}}},
            "candidates",
        ),
        ({"fusion": "transformer"}, "cannot be trained with differential privacy"),
    ],
)
def test_what_breaks_the_accounting_is_refused_before_any_question(keys, reason):
    with pytest.raises(MmsubError, match=reason):
        plan_privacy(make_study(["x"], **keys, **{"privacy.epsilon": 8}), ["x"])


def spent_before_refusal(gates, reason):
    with pytest.raises(MmsubError, match=reason):
        federate(gates, train)
    return {gate.store.ledger.epsilon for gate in gates}


def test_a_network_too_large_for_the_sites_features_costs_no_privacy():
    model = {"kind": "mlp", "hidden": [8192]}
    study = make_study(["x"], **{"modalities.x.model": model, "privacy.epsilon": 8})
    gates = open_gates(study, make_cohort(widths={"x": 500}))
    assert spent_before_refusal(gates, "4,096,000 weights") == {0}


def test_sites_with_unlike_features_spend_no_privacy():
    gates = open_gates(make_study(["x"], **{"privacy.epsilon": 8}), make_cohort(widths={"x": 8}))
    inputs = gates[0].site.cohort.inputs
    inputs["x"] = replace(inputs["x"], layout="another encoder")
    assert spent_before_refusal(gates, "features differ") == {0}


@pytest.mark.parametrize(
    ("modality", "model"),
    [
        ("image", {"kind": "patches", "hidden": [300, 200]}),
        ("image", {"kind": "attention", "hidden": [300], "attention": 100}),
        ("graph", {"kind": "pna", "hidden": [300, 100, 50]}),
    ],
)
def test_the_planned_size_is_nearly_that_of_the_built_network(modality, model):
    study = load_study({"classes": ["a", "b"], "modalities": {modality: {"model": model}}})
    network = study.modalities[modality].model
    setup = ArrayBundle({"kept": np.arange(40), "degrees": np.ones(8, int)}, {"batch_norm": False})
    built = len(flatten(network.build(setup, None, study, starting=True)))
    assert 0.96 * built < network.hidden_weights(modality, study, 40) <= built


def test_batch_norm_is_refused():
    study = study_of(WithBatchNorm(kind="mlp", private_rate=1))
    study = study.model_copy(update={"privacy": study.privacy.model_copy(update={"epsilon": 8})})
    with pytest.raises(MmsubError, match="BatchNorm"):
        run(study, make_cohort(widths={"x": 8}, absent=0))
