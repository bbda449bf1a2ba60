"""A site answers what its own plan allows, whatever the coordinator sends."""

import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from mmsub._util.errors import MmsubError
from mmsub.deployment.description import describe
from mmsub.federation import fixed_point
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Noise, PatientSum, Scope
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import Round
from mmsub.jobs.base import Plan
from mmsub.jobs.train.stages import train
from mmsub.learning.scaling import prepare
from mmsub.learning.statistics import FeatureCounts, FeatureMoments
from mmsub.learning.training import LayoutBits, PatientCounts
from mmsub.privacy import accounting
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.store import SiteStore
from mmsub_simulation.hospitals import federate, open_gates
from tests.privacy.conftest import third_party_study
from tests.support import make_cohort, make_study, with_features

PRIVATE = {"privacy.epsilon": 8}


class Scores(PatientSum):
    """A third party's question, which computes with whatever scaling it is sent."""

    scaling: Attached
    width: int

    def scopes(self):
        return [Scope(("x",), None)]

    def shapes(self, study):
        return {"sums": (self.width,)}

    def sensitivity(self):
        return 1

    def rows(self, site, chosen):
        features = site.inputs("x").features[chosen[site.cohort.rows["x"]]]
        yield prepare(self.scaling, features)[:, : self.scaling.meta.get("columns")]


def scores(sites, width=8, meta=None, **arrays):
    scaling = {"kept": np.arange(8), "mean": np.zeros(8), "scale": np.ones(8)} | arrays
    noise = sites.noise["inventory"]
    return Scores(scaling=ArrayBundle(scaling, meta), width=width, noise=noise)


def total(sites, question):
    return fixed_point.decode(sum(sites.ask(question, site=name) for name in sites.gates), sites=4)


def counts(noise):
    return PatientCounts(modalities=("x", "y"), noise=noise)


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr("mmsub.privacy.mechanism.Draws.normal", lambda self, size: np.zeros(size))


def test_a_question_that_only_an_import_registered_is_refused(hospitals):
    sites = hospitals(make_study(**PRIVATE))
    assert sites.refusal(scores(sites)).code is Code.BEYOND_STUDY


def test_a_third_partys_own_question_is_answered(hospitals, no_noise):
    sites = hospitals(third_party_study(**PRIVATE))
    rows = make_cohort().inputs["x"].features
    clipped = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1)
    assert total(sites, scores(sites)) == pytest.approx(clipped.sum(axis=0), abs=1e-6)


def test_a_narrow_row_is_not_broadcast_over_a_wide_answer(hospitals, no_noise, caplog):
    sites = hospitals(third_party_study(**PRIVATE))
    assert not total(sites, scores(sites, 100_000, {"columns": 1})).any()
    assert "Scores failed for" in caplog.text


def test_a_patient_for_whom_a_question_fails_only_adds_nothing(hospitals, no_noise):
    def lacking(features):
        features[0, 0] = np.nan
        return features

    cohort = with_features(make_cohort(), "x", lacking)
    sites = hospitals(third_party_study(**PRIVATE), cohort=cohort)
    rows = cohort.inputs["x"].features[1:]
    clipped = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1)
    found = total(sites, scores(sites, precision=np.zeros((8, 8))))
    assert found == pytest.approx(clipped.sum(axis=0), abs=1e-6)


def test_the_coordinator_cannot_choose_the_noise_or_repeat_a_release(hospitals):
    sites = hospitals(make_study(**PRIVATE))
    planned = sites.noise["inventory"]
    assert sites.refusal(counts(Noise(group="all", multiplier=50))).code is Code.BEYOND_STUDY
    sites.ask(counts(planned.model_copy(update={"multiplier": 0.5, "rate": 0.1})))
    assert sites.gates["site0"].store.ledger.runs[0].spending == [(planned, 1)]
    assert sites.refusal(counts(planned), number=1).code is Code.BUDGET


def test_a_run_that_began_with_unplanned_noise_cannot_spend_its_plan_on_top(hospitals):
    sites = hospitals(make_study(**PRIVATE))
    sites.ask(counts(sites.noise["inventory"]))
    sites.gates["site0"].store.ledger.runs[0].spending = [(Noise(group="all", multiplier=1), 1)]
    assert sites.refusal(counts(sites.noise["inventory"]), number=1).code is Code.BUDGET


def test_a_sampled_release_is_charged_with_the_whole_plan_and_needs_no_accountant(monkeypatch):
    monkeypatch.setattr(accounting, "epsilon_spent", None)
    spending = {Noise(group="training", multiplier=50, rate=0.1): 1}
    assert accounting.epsilon_charged(spending, planned=3, delta=1e-5) == 3


def test_reusing_a_model_is_approved_and_its_releases_are_not_made_again(hospitals):
    agreement = hospitals(make_study(**PRIVATE)).agreement
    reusing = Agreement(**agreement.model_dump(), reused={"x": "a" * 64})
    assert reusing.fingerprint != agreement.fingerprint
    assert f"finished x model as it is (digest {'a' * 24})" in describe(reusing, "site0")
    assert not any(name.startswith("modalities.x.") for name in Plan(reusing).releases)
    with pytest.raises(MmsubError, match="same --from"):
        federate(open_gates(agreement.study, make_cohort(), reused=reusing.reused), train)


def test_an_unknown_job_is_named(hospitals):
    agreement = hospitals(make_study(**PRIVATE)).agreement
    for job in ("base", "mine"):
        with pytest.raises(MmsubError, match=f"no job '{job}'"):
            Plan(agreement.model_copy(update={"job": job}))


@pytest.mark.parametrize(
    "questions",
    [
        [FeatureCounts(modality="x", patients=None, width=50_000_000)],
        [FeatureCounts(modality="x", patients=None, width=8)] * 256,
        [
            FeatureMoments(
                modality="x",
                patients=50,
                features=ArrayBundle({"kept": np.arange(8), "paired": np.zeros(16_000, int)}),
            )
        ],
        [Scores(scaling=ArrayBundle({}), width=5_000_000)] * 40,
    ],
)
def test_a_round_larger_than_the_study_needs_is_refused_before_it_takes_memory(
    hospitals, questions
):
    sites = hospitals(third_party_study(), trust_coordinator=True)
    frames = frames_of(sites, questions)
    tracemalloc.start()
    try:
        with pytest.raises(Refusal) as raised:
            sites.gates["site0"].reply(frames)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert raised.value.code is Code.BEYOND_STUDY
    assert peak < 10 << 20


def test_a_site_that_forgot_its_answer_repeats_it_and_no_other_answer_shares_its_noise(hospitals):
    sites = hospitals(make_study(**PRIVATE, **{"privacy.masks": False}), min_sites=1)
    question, known = counts(sites.noise["inventory"]), sites.gates["site0"]

    def forgetful(site=known.site, key=sites.keys["site0"], question=question):
        sites.gates["site0"] = Gate(
            site, sites.agreement, policy=sites.policy, mask_key=key, store=SiteStore()
        )
        try:
            return fixed_point.decode(sites.ask(question), sites=1)
        finally:
            sites.gates["site0"] = known

    first = forgetful()
    assert np.array_equal(forgetful(), first)
    changed = with_features(known.site.cohort, "x", lambda x: x + 1)
    for other in (
        forgetful(site=type(known.site)("site0", known.site.study, changed)),
        forgetful(key=sites.keys["site1"]),
        forgetful(question=question.model_copy(update={"modalities": ("y", "x")})),
    ):
        assert np.abs((other - first + 0.5) % 1 - 0.5).mean() > 0.1


def test_a_sum_that_comes_out_otherwise_on_the_same_data_has_other_noise(hospitals, monkeypatch):
    """As when a restored site is asked a round again, and a slide can no longer be read."""
    sites = hospitals(third_party_study(**PRIVATE))
    sites.stop()

    def answer():
        sites.gates["site0"].store = SiteStore()
        return sites.ask(scores(sites))[:-1].view(np.int64)

    first, rows, unread = answer(), Scores.rows, sites.cohorts["site0"].inputs["x"].patients[0]
    monkeypatch.setattr(
        Scores, "rows", lambda *given: None if unread in given[1].cohort.patients else rows(*given)
    )
    difference = (answer() - first) / fixed_point.ONE
    sites.gates.clear()
    assert np.linalg.norm(difference) > 2


def test_a_round_that_fails_has_done_no_work_on_patients(hospitals, monkeypatch):
    sites, seen = hospitals(third_party_study(**PRIVATE)), []
    monkeypatch.setattr(Scores, "rows", lambda *given: seen.append(given))
    monkeypatch.setattr(LayoutBits, "answer", lambda self, site: {})
    with pytest.raises(ValueError, match="shapes"):
        sites.gates["site0"].reply(frames_of(sites, [scores(sites), LayoutBits(modality="x")]))
    assert not seen


def frames_of(sites, questions, names=None):
    roster = Roster(sites.agreement, names)
    return Round(questions, agreement=sites.agreement.fingerprint, roster=roster).frames("site0")


def test_a_modality_needs_its_holders_among_the_sites_that_answer(hospitals):
    cohort = make_cohort()
    lacking = {p for p, site in zip(cohort.patients, cohort.sites, strict=True) if site == "site1"}
    y = cohort.inputs["y"]
    y = y.take(np.flatnonzero([patient not in lacking for patient in y.patients]))
    sites = hospitals(
        make_study(**PRIVATE), cohort=replace(cohort, inputs={**cohort.inputs, "y": y})
    )
    question = counts(sites.noise["inventory"])
    assert sites.refusal(question, sites=["site0", "site1", "site2"]).code is Code.FLOORS
    assert len(sites.ask(question, sites=["site0", "site2", "site3"]))


def test_arrays_and_labels_cannot_pile_up(hospitals, monkeypatch):
    monkeypatch.setattr("mmsub.jobs.base.BYTES_PER_MODEL", 1 << 20)
    sites = hospitals(third_party_study(**PRIVATE))
    assert sites.refusal(scores(sites, spare=np.zeros(1 << 19))).code is Code.BEYOND_STUDY
    assert sites.refusal(scores(sites, meta={"spare": " " * (4 << 20)})).code is Code.MALFORMED
    roster = Roster(sites.agreement)
    assert not roster.holders(("x", "made up")) and roster.holders(("x",) * 9)
    assert list(roster._holders) == [{"x"}]


def test_a_model_that_is_larger_than_its_study_meets_no_patient(tmp_path, caplog):
    gates = open_gates(make_study(), make_cohort(sites=1), folder_of=lambda site: tmp_path / site)

    def work(federation):
        model = train(federation).model
        reference = model.references["x"]
        wide = ArrayBundle({**reference.arrays, "kept": np.zeros(10_000, int)}, reference.meta)
        replace(model, references={"x": wide}).save(tmp_path / "site0" / "model")

    federate(gates, work)
    assert "does not allow the shape" in caplog.text
    assert not (tmp_path / "site0" / "results.json").exists()


def test_the_approval_says_when_the_epsilon_can_be_taken_again(hospitals):
    for consents in (False, True):
        agreement = hospitals(make_study(**PRIVATE), may_be_left_behind=consents).agreement
        assert ("may start over without site1" in describe(agreement, "site0")) == consents


def test_a_delivered_model_is_stored_before_the_reply_and_meets_patients_after_the_run(tmp_path):
    gates = open_gates(make_study(), make_cohort(sites=1), folder_of=lambda site: tmp_path / site)
    folder = tmp_path / "site0"

    def work(federation):
        train(federation)
        assert (folder / "model" / "model.json").is_file()
        assert not (folder / "results.json").exists()

    federate(gates, work)
    assert {path.name for path in folder.iterdir()} == {"model", "results.json", "report.html"}

    shutil.rmtree(folder)
    folder.write_text("a file where the folder should be")
    gates = open_gates(make_study(), make_cohort(sites=1), folder_of=lambda site: folder)
    with pytest.raises(MmsubError, match="site0 did not answer"):
        federate(gates, train)
