from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mmsub._util.arrays import softmax
from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.site import Site
from mmsub.models.mlp import Mlp
from mmsub.networks import fedavg
from mmsub.networks.fedavg import ServerAdam
from mmsub.networks.network import epoch_batches
from mmsub.networks.questions import HeldOutLoss, TrainedWeights
from mmsub.networks.torch.weights import flatten, restore
from mmsub.study import load_study
from tests.support import make_cohort, make_study, run, run_recording_totals

COHORT = make_cohort(widths={"x": 8}, absent=0)
FULL_BATCH_SGD = {"optimiser": "sgd", "learning_rate": 0.3, "batch_size": 999, "dropout": 0}


def study_with(**settings):
    model = {"kind": "mlp", "hidden": [6], "rounds": 3, "patience": None, **settings}
    return make_study(["x"], **{"modalities.x.model": model, "fusion": "simple_ensemble"})


def study_of(model):
    study = study_with()
    section = study.modalities["x"].model_copy(update={"model": model})
    return study.model_copy(update={"modalities": {"x": section}})


def weights_of(study, cohort=COHORT):
    return run(study, cohort).model.modalities["x"]["weights"]


def training_patients(study):
    return COHORT.select(Site("", study, COHORT).members("training"))


@pytest.mark.parametrize("imbalance", ["none", "loss_weights"])
def test_one_full_step_a_round_is_gradient_descent_on_the_pooled_patients(imbalance):
    study = study_with(**FULL_BATCH_SGD, imbalance=imbalance)
    fitted, model = run(study, COHORT).model.modalities["x"], study.modalities["x"].model
    own = training_patients(study)
    _, features, _ = model.differentiable(fitted, own.inputs["x"], study)
    module = restore(model.examples(fitted, own.inputs["x"], study))
    optimiser = torch.optim.SGD(module.parameters(), lr=0.3)
    weight = torch.tensor(1 / np.bincount(COHORT.labels)).float() if imbalance != "none" else None
    for _ in range(3):
        optimiser.zero_grad()
        nn.CrossEntropyLoss(weight)(module(features), torch.tensor(own.labels)).backward()
        optimiser.step()
    np.testing.assert_allclose(fitted["weights"], flatten(module), atol=1e-5)


def test_the_seed_decides_the_weights_and_torch_keeps_its_own_generator():
    study, state = study_with(imbalance="oversample"), torch.get_rng_state()
    first = weights_of(study)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(3)
    assert np.array_equal(first, weights_of(study))
    assert not np.array_equal(first, weights_of(study.model_copy(update={"seed": 1})))


def test_blocks_and_restarts_leave_the_weights_as_they_are(monkeypatch):
    study = study_with(server_optimiser="adam", patience=5)
    whole = weights_of(study)
    monkeypatch.setattr("mmsub._util.parallel.BLOCK_BYTES", 32)
    monkeypatch.setattr("mmsub.federation.wire._SMALLEST_VIEW", 1)
    monkeypatch.setattr(Site, "cached", lambda self, key, make: make())
    assert np.array_equal(weights_of(study), whole)


def test_a_round_costs_four_bytes_a_weight_and_one_trip():
    short, long = (run(study_with(hidden=[5000], rounds=n), COHORT).record for n in (2, 3))
    weights = long["modalities"]["x"]["weights"]
    assert long["rounds"] - short["rounds"] == 1
    for site, sent in long["bytes_sent"].items():
        assert 4 <= (sent - short["bytes_sent"][site]) / weights < 4.01


def test_a_change_too_large_for_four_bytes_is_asked_again_in_eight(monkeypatch):
    monkeypatch.setattr(fedavg, "WIDE_SPAN", 20)
    study = study_with(**FULL_BATCH_SGD | {"learning_rate": 300}, hidden=[], rounds=2)
    outcome, seen = run_recording_totals(study, COHORT)
    asked = [(q.wide, q.length) for q, _ in seen if isinstance(q, TrainedWeights)]
    assert asked == [(False, 27), (True, 20), (True, 7)] * 2
    pooled = weights_of(study, replace(COHORT, sites=None))
    assert np.abs(pooled).max() > 30
    np.testing.assert_allclose(outcome.model.modalities["x"]["weights"], pooled, atol=1e-3)


def test_early_stopping_ships_the_best_round():
    settings = {"learning_rate": 0.1, "local_epochs": 3}
    stopped = run(study_with(**settings, rounds=50, patience=2), COHORT).models["x"]
    best, losses = stopped.summary["best_round"], stopped.summary["held_out_curve"]
    assert len(losses) == best + 2 < 50 and losses[best - 1] == min(losses)
    assert stopped.held_out is stopped.final
    assert np.array_equal(stopped.final["weights"], weights_of(study_with(**settings, rounds=best)))


def test_held_out_patients_do_not_train_the_network():
    study = study_with()
    held_out = Site("", study, COHORT).members("held_out")
    labels = COHORT.labels.copy()
    labels[held_out] = np.roll(labels[held_out], 1)
    assert np.array_equal(weights_of(study), weights_of(study, replace(COHORT, labels=labels)))


def test_local_steps_take_the_place_of_epochs():
    by_steps = weights_of(study_with(**FULL_BATCH_SGD, local_steps=4, local_epochs=2))
    assert np.array_equal(by_steps, weights_of(study_with(**FULL_BATCH_SGD, local_epochs=4)))


def test_fedprox_holds_sites_near_the_shared_weights():
    start = weights_of(study_with(rounds=1, learning_rate=1e-12))
    settings = {**FULL_BATCH_SGD, "rounds": 1, "local_epochs": 20}
    free, held = (weights_of(study_with(**settings, proximal=mu)) - start for mu in (0, 2))
    assert 0 < np.linalg.norm(held) < np.linalg.norm(free) / 4


def test_the_server_optimiser_is_adam():
    ours, parameter = ServerAdam(5, learning_rate=0.1), torch.zeros(5, requires_grad=True)
    theirs = torch.optim.Adam([parameter], lr=0.1, betas=(0.9, 0.99), eps=1e-6)
    moved = np.zeros(5)
    for change in np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32):
        moved += ours.step(change)
        parameter.grad = -torch.tensor(change)
        theirs.step()
    np.testing.assert_allclose(moved, parameter.detach(), atol=1e-6)


@pytest.mark.parametrize("native", [True, False])
def test_mixed_precision_stays_close_to_full_and_is_never_emulated(native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    full, mixed = (
        weights_of(load_study(study_with(**FULL_BATCH_SGD, mixed_precision=m), {"device": "cpu"}))
        for m in (False, True)
    )
    difference = np.abs(full - mixed).max()
    assert difference < 0.01 and (difference > 0) == native


@given(
    st.lists(st.integers(0, 2), max_size=60),
    st.sampled_from(["oversample", "stratified"]),
    st.integers(0, 99),
)
def test_resampling_follows_the_class_counts_of_the_study_not_of_the_site(labels, remedy, seed):
    labels, counts = np.array(labels, dtype=int), np.array([600, 200, 100])
    generator = np.random.default_rng(seed)
    batches = epoch_batches(labels, remedy, counts, batch_size=8, generator=generator)
    drawn = np.array([np.bincount(labels[rows], minlength=3) for rows in batches]).reshape(-1, 3)
    repeats = (600 if remedy == "oversample" else 300) / counts
    assert (np.abs(drawn.sum(axis=0) - repeats * np.bincount(labels, minlength=3)) <= 1).all()
    assert all(0 < len(rows) <= 8 for rows in batches)
    if remedy == "stratified" and batches:
        assert np.ptp(drawn, axis=0).max() <= 1


@pytest.mark.parametrize("remedy", ["none", "oversample", "stratified", "loss_weights"])
def test_probabilities_have_the_true_class_shares_whatever_the_remedy(remedy):
    shuffled = replace(COHORT, labels=np.random.default_rng(0).permutation(COHORT.labels))
    study = study_with(**FULL_BATCH_SGD, hidden=[], rounds=15, imbalance=remedy)
    fitted = run(study, shuffled).model.modalities["x"]
    mean = softmax(study.modalities["x"].model.logits(fitted, COHORT.inputs["x"], study)).mean(0)
    shares = np.bincount(COHORT.labels) / len(COHORT)
    np.testing.assert_allclose(mean, shares, atol=0.06)
    np.testing.assert_allclose(np.exp(fitted["log_prior"]), shares, atol=0.01)


def test_a_model_of_the_first_release_keeps_its_equal_classes():
    study = study_with(imbalance="oversample", rounds=1)
    fitted, model = run(study, COHORT).model.modalities["x"], study.modalities["x"].model
    stored = ArrayBundle({**fitted.arrays, "log_prior": np.log([1 / 3] * 3)}, fitted.meta)
    examples = model.examples(stored, COHORT.inputs["x"], study)
    scores = torch.tensor(examples.batcher(np.arange(len(COHORT)))[0])
    raw = restore(examples, stored["weights"]).eval()(scores).detach()
    np.testing.assert_allclose(model.logits(stored, COHORT.inputs["x"], study), raw, atol=1e-5)


def test_the_candidate_with_the_lowest_held_out_loss_ships():
    study = study_with(candidates={"learning_rate": [1e-6, 0.03], "hidden": [[4], [9]]})
    outcome = run(study, COHORT)
    summary = outcome.models["x"].summary
    assert len(summary["candidates"]) == 4 and summary["chosen"]["learning_rate"] == 0.03
    assert (
        summary["chosen"]
        == min(summary["candidates"], key=lambda c: c["held_out_loss"])["settings"]
    )
    alone = run(study_with(**summary["chosen"]), COHORT).model
    assert np.array_equal(outcome.model.outputs(COHORT).logits, alone.outputs(COHORT).logits)


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ({"learning_rat": [1]}, "Did you mean 'learning_rate'"),
        ({"dropout": [0.1, 2]}, "less than 1"),
        ({"dropout": []}, "from 1 to 32"),
        ({"rounds": list(range(1, 34))}, "from 1 to 32"),
    ],
)
def test_bad_candidates_are_named(candidates, message):
    with pytest.raises(MmsubError, match=message):
        study_with(candidates=candidates)


def test_totals_state_the_patients_that_they_cover():
    study = study_with(patience=1)
    _, seen = run_recording_totals(study, COHORT)
    trained = len(training_patients(study))
    for kind, patients in ((TrainedWeights, trained), (HeldOutLoss, len(COHORT) - trained)):
        assert {q.scopes()[0].patients for q, _ in seen if isinstance(q, kind)} == {patients}


def test_too_few_held_out_patients_stop_early_stopping():
    cohort = make_cohort(widths={"y": 4, "x": 8}, absent=0)
    cohort = replace(cohort, inputs={**cohort.inputs, "x": cohort.inputs["x"].take(np.arange(25))})
    with pytest.raises(MmsubError, match="too few to stop early"):
        run(make_study(**{"modalities.x.model": "mlp"}), cohort)


class WithBatchNorm(Mlp):
    def build(self, setup, inputs, study, *, starting):
        frozen = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8)).requires_grad_(False)
        return nn.Sequential(frozen, nn.BatchNorm1d(8, momentum=1), nn.Linear(8, 3))


def test_frozen_layers_stay_at_the_sites_and_batch_norm_statistics_are_averaged():
    model = WithBatchNorm(
        kind="mlp", rounds=2, patience=None, batch_size=999, server_optimiser="adam"
    )
    study = study_of(model)
    fitted = run(study, COHORT).model.modalities["x"]
    assert len(fitted["weights"]) == 2 * 8 + 9 * 3 + 2 * 8
    module, features, _ = model.differentiable(fitted, training_patients(study).inputs["x"], study)
    np.testing.assert_allclose(module[1].running_mean, module[0](features).mean(dim=0), atol=1e-5)


class StartsDifferently(Mlp):
    def build(self, setup, inputs, study, *, starting):
        torch.manual_seed(len(inputs))
        return nn.Linear(8, 3)


def test_sites_that_start_from_different_weights_are_stopped():
    with pytest.raises(MmsubError, match="different weights"):
        run(study_of(StartsDifferently(kind="mlp")), COHORT)


def test_a_network_that_diverges_is_an_error_with_a_remedy(caplog):
    with pytest.raises(MmsubError):
        run(study_with(optimiser="sgd", learning_rate=1e12, local_epochs=5), COHORT)
    assert "Lower its learning_rate" in caplog.text
