"""Runs add up for each patient, by mu squared where that is sound."""

import json
import shutil

import numpy as np
import pytest

from mmsub.federation import fixed_point
from mmsub.federation.question import Noise
from mmsub.federation.refusal import Code
from mmsub.learning.training import PatientCounts
from mmsub.privacy.accounting import gaussian_epsilon, gaussian_mu, mu_spent
from mmsub.privacy.budget import Charge, Spent, add_up
from mmsub_client.gate.store import read_ledger
from mmsub_client.hospital import Hospital
from mmsub_server.coordinator import Coordinator
from tests.released.conftest import released  # noqa: F401
from tests.released.test_deployment import folder  # noqa: F401
from tests.support import make_cohort, make_study

EVERYONE = make_cohort()
EARLY = EVERYONE.select(np.arange(len(EVERYONE)) < 160)


def study(epsilon):
    return make_study(**{"privacy.epsilon": epsilon})


def spend_all(sites):
    """Every planned release, from one site."""
    plan = sites.gates["site0"]._plan
    noises = [plan.noise[name] for name, own in plan.releases.items() for _ in range(own.steps)]
    for number, noise in enumerate(noises):
        sites.ask(PatientCounts(modalities=("x",), noise=noise), number=number)
    return noises


def counted(sites):
    question = PatientCounts(modalities=("x", "y"), noise=sites.noise["inventory"])
    words = sum(sites.ask(question, site=name) for name in sites.gates)
    return fixed_point.decode(words, sites=len(sites.gates))[6:9].sum()


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr("mmsub.privacy.mechanism.Draws.normal", lambda self, size: np.zeros(size))


def gaussian(epsilon):
    return Charge.in_full(epsilon, 1e-5, sampled=False)


def test_the_ledger_agrees_with_dp_accounting(hospitals):
    import dp_accounting

    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for nonce in ("first", "second"):
        sites = hospitals(study(5), nonce=nonce)
        noises = spend_all(sites)
        for noise in set(noises):
            accountant.compose(dp_accounting.GaussianDpEvent(noise.multiplier), noises.count(noise))
        spent = read_ledger(sites.folder / "site0").epsilon
        assert spent == pytest.approx(accountant.get_epsilon(1e-5), abs=0.005)
    assert 7.4 < spent < 7.6


@pytest.mark.parametrize("epsilon", [0.05, 1, 8, 50, 2000])
def test_mu_and_epsilon_convert_both_ways(epsilon):
    found = gaussian_epsilon(gaussian_mu(epsilon, 1e-5), 1e-5)
    assert found == pytest.approx(epsilon, abs=1e-6)


def test_a_coordinator_that_chooses_each_run_after_the_last_gains_nothing():
    """It goes on in small runs while the loss is low, and spends the rest at once if it is high."""
    random, budget, epsilon = np.random.default_rng(0), gaussian_mu(2, 0.02) ** 2, 2
    loss, left = np.zeros(400_000), np.full(400_000, budget)
    for step in range(8):
        share = np.where((loss > 0.5) | (step == 7), left, np.minimum(left, budget / 8))
        loss += share / 2 + np.sqrt(share) * random.standard_normal(len(loss))
        left -= share
    assert np.mean((1 - np.exp(epsilon - loss)).clip(0)) == pytest.approx(0.02, rel=0.03)


def test_a_sampled_run_and_all_before_it_add_plainly():
    sampled = Charge.in_full(1, 1e-5, sampled=True)
    assert mu_spent({Noise(group="all", multiplier=3, rate=0.1): 1}) is None
    abandoned = gaussian(3)._replace(mu=0.1)
    assert add_up([gaussian(2), abandoned, sampled]).epsilon == 6
    after = add_up([gaussian(2), gaussian(2)]).epsilon
    assert add_up([sampled, gaussian(2), gaussian(2)]).epsilon == 1 + after < 4


@pytest.mark.parametrize("before", [[], [gaussian(7)], [Charge(5, 1e-5), gaussian(1)]])
def test_what_is_said_to_be_left_fits_and_no_more(before):
    left = add_up(before).left(8, 1e-5)
    assert add_up([*before, gaussian(left)]).epsilon <= 8 + 1e-6
    assert add_up([*before, gaussian(left + 0.011)]).epsilon > 8
    assert Spent().plus(gaussian(8)).left(8, 1e-5) == 0


def test_new_patients_have_a_fresh_budget_and_spent_ones_are_left_out(hospitals, no_noise):
    first = hospitals(study(8), cohort=EARLY)
    spend_all(first)
    again = hospitals(study(8), cohort=EARLY, nonce="again")
    question = PatientCounts(modalities=("x",), noise=again.noise["inventory"])
    assert again.refusal(question).code is Code.BUDGET

    later = hospitals(study(8), nonce="later")
    assert counted(later) == pytest.approx(len(EVERYONE) - len(first.cohorts["site0"]))
    ledger = read_ledger(later.folder / "site0")
    assert 7.9 < ledger.epsilon <= 8 and len(ledger.groups) == 2
    stored = b"".join(path.read_bytes() for path in later.folder.rglob("*") if path.is_file())
    assert b"PATIENT" not in stored.upper().replace(b"PATIENTS", b"").replace(b"PATIENTCOUNTS", b"")


def test_a_run_that_was_charged_in_full_still_lists_its_patients(hospitals):
    sites = hospitals(study(8))
    ledger, cohort = sites.gates["site0"].store.ledger, sites.cohorts["site0"]
    ledger.charge_in_full(sites.agreement, sorted(sites.gates), cohort.digest)
    counted(sites)
    assert not ledger.unlisted


def test_a_run_keeps_its_patients_when_the_budget_is_raised(hospitals, no_noise):
    spend_all(hospitals(study(8), cohort=EARLY))
    later = hospitals(study(8), nonce="later")
    question = PatientCounts(modalities=("x",), noise=later.noise["modalities.x.gradients"])
    later.ask(question)
    before = later.gates["site0"]._taking_part
    later.policy = later.policy.model_copy(update={"epsilon_budget": 30})
    later.start("site0")
    later.ask(question, number=1)
    assert (later.gates["site0"]._taking_part == before).all() and not before.all()


@pytest.mark.parametrize("lost", ["site0-patients.key", "site0/patients"])
def test_a_lost_list_or_key_counts_against_everyone(hospitals, lost):
    first = hospitals(study(8), cohort=EARLY)
    spend_all(first)
    shutil.move(first.folder / lost, first.folder / "elsewhere")
    later = hospitals(study(8), nonce="later")
    question = PatientCounts(modalities=("x",), noise=later.noise["inventory"])
    assert later.refusal(question).code is Code.BUDGET


def test_an_old_ledger_counts_against_those_held_when_it_migrates(folder):  # noqa: F811
    hospital, coordinator = Hospital(folder / "north"), Coordinator(folder / "coordinator")
    agreement = coordinator.propose(overrides={"privacy.epsilon": 2}, again=True)
    review = hospital.review(coordinator.agreement_file)
    assert "at most 7 of their budget of 8" in " ".join(review.description.split())
    assert "What to expect" in review.description
    assert "room for one more of epsilon 7.55" in coordinator.outlook(agreement)[-1]
    (run,) = json.loads((hospital.store_folder / "ledger.json").read_bytes())["runs"]
    assert run["patients"] and read_ledger(hospital.store_folder).epsilon == run["epsilon"]

    agreement = coordinator.propose(overrides={"privacy.epsilon": 8}, again=True)
    cohort, objections = hospital.examine(agreement)
    assert "epsilon_budget" in objections[0]
    grown = type(cohort)([*cohort.patients, "newcomer"], cohort.labels, {})
    assert hospital.budgets(agreement, grown).taking_part.tolist() == [False] * len(cohort) + [True]
