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
from mmsub.networks.torch.gradients import PatientDifferentiator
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
    start = flatten(restore(task.examples(Site("", study, cohort))["all"]))
    return PatientGradients(task=task, weights=(ArrayBundle({"values": 3 * start}),), clip=CLIP)


class HugeBag:
    def __len__(self):
        return 5000

    def features(self, rows):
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


@pytest.mark.parametrize("kind", ["mlp", "snn"])
def test_ghost_clipping_gives_the_sum_that_opacus_does(kind):
    from opacus import GradSampleModule

    study, cohort = study_with(kind=kind, hidden=[9, 7]), make_cohort(700, {"x": 8}, absent=0)
    question, site = gradient_question(study, cohort), Site("", study, cohort)
    chosen = np.arange(len(cohort)) % 7 > 0
    examples = question.task.examples(site)["all"]
    module = restore(examples, question.sent).train()
    for layer in module.body[2::3]:
        layer.eval()
    logits = GradSampleModule(module, loss_reduction="sum")(
        torch.tensor(examples.batcher(np.flatnonzero(chosen))[0], requires_grad=True)
    )
    labels = torch.tensor(cohort.labels[chosen])
    torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
    rows = torch.cat([p.grad_sample.flatten(1) for p in module.parameters()], dim=1).detach()
    factors = (CLIP / rows.norm(dim=1)).clamp(max=1)
    assert factors.min() < 1 == factors.max()
    ours = clipped_sum(question, site, chosen, batched=True)
    np.testing.assert_allclose(ours, factors @ rows, atol=1e-4)
    few = chosen & (np.arange(len(cohort)) < 9)
    alone, together = (clipped_sum(question, site, few, batched=b) for b in (False, True))
    np.testing.assert_allclose(alone, together, atol=1e-6)


@pytest.mark.parametrize(("kind", "hidden"), [("snn", [900, 701]), ("mlp", [128, 64])])
def test_other_patients_change_no_bit_of_a_patients_gradient(kind, hidden):
    """Crafted weights can make the rounding of a sum decide a gradient's direction."""
    study, cohort = study_with(kind=kind, hidden=hidden), make_cohort(90, {"x": 37}, absent=0)
    question = gradient_question(study, cohort)
    own = PatientDifferentiator(question.task.examples(Site("", study, cohort))["all"])

    def factors(rows):
        ((_, block),) = own.gradients(question.sent, np.array(rows))
        return torch.cat([part for pair in block._factors for part in pair], dim=1)

    everyone = factors(range(90))
    for rows in ([5], [2, 5], range(1, 70), range(0, 90, 7)):
        assert torch.equal(factors(rows), everyone[list(rows)])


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
    model = {"kind": "mlp", "hidden": [8192], "private_rate": 1}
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
