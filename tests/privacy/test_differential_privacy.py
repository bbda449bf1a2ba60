from dataclasses import replace

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant
from scipy import stats

from mmsub.federation import fixed_point
from mmsub.federation.question import Noise, PatientSum, Scope
from mmsub.federation.site import Site
from mmsub.privacy.accounting import Release, epsilon_spent, plan_noise
from mmsub.privacy.mechanism import Draws, clipped_sum
from tests.privacy.conftest import third_party_study
from tests.support import fused_probabilities, make_cohort, make_study, run_recording_totals

STUDY = make_study(**{"privacy.epsilon": 8})


class Constant(PatientSum):
    value: float = 0

    def scopes(self):
        return [Scope((), None)]

    def shapes(self, study):
        return {"values": (20_000,)}

    def sensitivity(self):
        return 2

    def rows(self, site, chosen):
        yield np.full((chosen.sum(), 20_000), self.value)


def group_sum(question, site, group="all", **options):
    return clipped_sum(question, site, site.members(group), **options)


@pytest.fixture(scope="module")
def recorded():
    return run_recording_totals(STUDY, make_cohort(900))


def independent_epsilon(noises, delta=1e-5):
    def of_side(side):
        accountant = PLDAccountant(value_discretization_interval=1e-3)
        covering = [noise for noise in noises if noise.group in ("all", side)]
        for noise in set(covering):
            event = dp_accounting.GaussianDpEvent(noise.multiplier)
            accountant.compose(
                dp_accounting.PoissonSampledDpEvent(noise.rate, event), covering.count(noise)
            )
        return accountant.get_epsilon(delta)

    return max(of_side("training"), of_side("held_out"))


def test_one_epsilon_covers_all_that_a_training_releases(recorded):
    questions = [question for question, _ in recorded[1] if question.reads_patients]
    assert all(isinstance(question, PatientSum) and question.noise for question in questions)
    assert 7.9 < independent_epsilon([question.noise for question in questions]) <= 8


def test_a_private_model_learns(recorded):
    cohort = make_cohort(seed=1)
    predicted = fused_probabilities(recorded[0].model, cohort).argmax(axis=1)
    assert (predicted == cohort.labels).mean() > 0.65


def test_a_plan_with_sampling_agrees_with_an_independent_accountant():
    releases = {"counts": Release("all", 0.1), "steps": Release("training", 0.9, 200, 0.1)}
    plan = plan_noise(releases, epsilon=3, delta=1e-5)
    spent = epsilon_spent({plan["counts"]: 1, plan["steps"]: 200}, delta=1e-5)
    assert 2.98 < spent <= 3
    assert spent == pytest.approx(
        independent_epsilon([plan["counts"], *[plan["steps"]] * 200]), abs=0.02
    )


@pytest.mark.parametrize("extreme", [1e9, -1e300, np.nan])
def test_one_extreme_patient_moves_no_answer_past_its_sensitivity(recorded, extreme):
    cohort = make_cohort(60, absent=0)
    latest = {(type(q), getattr(q, "modality", "")): q for q, _ in recorded[1] if q.reads_patients}
    assert len(latest) >= 6
    for question in latest.values():
        site = Site("site", STUDY, cohort)
        odd = np.arange(len(cohort)) == site.members(question.noise.group).argmax()
        inputs = {
            name: replace(own, features=np.where(odd[:, None], extreme, own.features))
            for name, own in cohort.inputs.items()
        }
        with np.errstate(all="ignore"):
            usual, changed, removed = (
                group_sum(question, Site("site", STUDY, patients), question.noise.group)
                for patients in (cohort, replace(cohort, inputs=inputs), cohort.select(~odd))
            )
        limit = question.sensitivity() * (1 + 1e-6)
        assert 0 < np.linalg.norm(usual - removed) <= limit
        assert np.linalg.norm(changed - removed) <= limit


class Together(Constant):
    """Each row depends on how many patients are in reach."""

    def rows(self, site, chosen):
        yield np.full((chosen.sum(), 20_000), (-1.0) ** len(site.cohort))


def test_no_question_can_make_a_row_depend_on_other_patients():
    cohort = make_cohort(30)
    whole, less = (
        group_sum(Together(), Site("site", STUDY, patients))
        for patients in (cohort, cohort.select(np.arange(30) > 0))
    )
    assert np.linalg.norm(whole - less) == pytest.approx(Together().sensitivity())


def test_isolating_patients_changes_no_honest_answer(recorded):
    site = Site("site", STUDY, make_cohort(60))
    for question in {type(q): q for q, _ in recorded[1] if q.reads_patients}.values():
        apart, together = (
            group_sum(question, site, question.noise.group, batched=batched)
            for batched in (False, True)
        )
        assert apart == pytest.approx(together, abs=1e-5)


def test_the_noise_is_gaussian_and_independent_on_any_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    draws = Draws(b"secret").normal(1_100_001)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert np.array_equal(draws, Draws(b"secret").normal(1_100_001))
    assert stats.kstest(draws, "norm").pvalue > 1e-3
    assert stats.kurtosis(draws) == pytest.approx(0, abs=0.03)
    # Each point gives two draws, so look for a link at every distance.
    for values in (draws, (draws**2 - 1) / 2**0.5):
        links = np.fft.irfft(np.abs(np.fft.rfft(values, 1 << 22)) ** 2)[1:600_000] / len(values)
        assert np.abs(links).max() < 0.008


@pytest.mark.parametrize("size", [1, 2, 3, 40])
def test_each_place_of_a_short_noise_is_gaussian(size):
    draws = np.array([Draws(b"secret", number).normal(size) for number in range(2000)])
    assert stats.kstest(draws, "norm").pvalue.min() > 1e-4


def test_the_gate_samples_at_the_stated_rate_and_only_from_the_group():
    site = Site("site", STUDY, make_cohort(400))
    noise = Noise(group="training", multiplier=1, rate=0.25)
    samples = np.array([Draws(b"secret", number).sample(site, noise) for number in range(20)])
    sizes = samples.sum(axis=1)
    assert not samples[:, site.members("held_out")].any()
    assert np.mean(sizes) == pytest.approx(site.members("training").sum() / 4, abs=9)
    assert np.std(sizes) > 2


@pytest.mark.parametrize(
    ("study", "policy", "variance"),
    [({}, {}, 4 / 3), ({"privacy.colluding_sites": 2}, {}, 2), ({}, {"add_whole_noise": True}, 4)],
)
def test_the_honest_sites_shares_alone_make_the_whole_noise(hospitals, study, policy, variance):
    sites = hospitals(third_party_study(**{"privacy.epsilon": 8}, **study), **policy)
    question = Constant(noise=sites.noise["inventory"])
    total = fixed_point.decode(sum(sites.ask(question, site=name) for name in sites.gates), sites=4)
    assert (
        stats.kstest(total / (question.noise.multiplier * 2 * variance**0.5), "norm").pvalue > 1e-6
    )
