"""Going on without a site in a private run, and what the others will not be talked into."""

import json
from contextlib import ExitStack, closing, nullcontext

import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant

from benchmarks._consortium import Consortium, model_difference
from benchmarks._synthetic import STUDY, write_hospitals
from benchmarks._trial import Trial
from mmsub._util.errors import MmsubError
from mmsub.deployment.status import StatusWriter
from mmsub_client.client_app import build_client_app
from mmsub_client.gate.store import read_ledger
from mmsub_client.site_gate import SiteGate, finish
from mmsub_server.departures import Attendance
from mmsub_server.run import Run
from mmsub_simulation.grid import LocalGrid


class Silent(Exception):
    pass


@pytest.fixture(scope="module")
def enrolled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lost")
    data = write_hospitals(folder, "ABCDE", 100)
    return Consortium(folder, STUDY, data, overrides=None, policy={})


@pytest.fixture
def trial(enrolled, tmp_path):
    return Trial(enrolled, tmp_path, {})


def run(trial, sites, falls_silent=lambda header: False, **options):
    """The last of `sites` falls silent, once the others have answered that round."""

    def app_of(name):
        hospital = trial.hospitals[name]
        gate = stack.enter_context(closing(SiteGate(hospital)))
        reply = gate.reply

        def faltering(frames):
            if name == sites[-1] and falls_silent(json.loads(frames[0])):
                raise Silent
            return reply(frames)

        gate.reply = faltering
        return build_client_app(
            lambda _: gate,
            on_farewell=lambda _, frames: finish(hospital, gate.disk, frames),
            stop_on=(Silent,),
        )

    with ExitStack() as stack:
        grid = LocalGrid(dict(enumerate(map(app_of, sites), 100)))
        return trial.coordinator.run(open_grid=lambda *_: nullcontext(grid), **options)


def lose(trial, sites, number, **options):
    with pytest.raises(Silent):
        run(
            trial,
            sites,
            lambda header: header["number"] == number and header["questions"],
            **options,
        )


def only_run(hospital):
    (own,) = read_ledger(hospital.store_folder).runs
    return own


def test_two_sites_are_lost_and_the_others_stay_within_the_approved_epsilon(trial):
    lose(trial, "ABCDE", 2)
    lose(trial, "ABCD", 6, without=["E"])
    lost = only_run(trial.hospitals["E"])
    out = run(trial, "ABC", without=["D"])
    record = json.loads((out / "run.json").read_text())
    assert record["lost_at_round"] == {"E": 2, "D": 6}
    assert "Sites: 5, of which 2 left" in (out / "model" / "MODEL_CARD.md").read_text()
    assert "E was lost at round 2" in (out / "report.html").read_text()
    # The figures are over the 300 patients who are left, and not over the 500 who were counted.
    figures = record["metrics"]["all available"]
    assert figures["patients"] == pytest.approx(300, abs=60)
    assert figures["accuracy"] > 0.75

    hospital, accountant = trial.hospitals["A"], PLDAccountant()
    for noise, steps in only_run(hospital).spending:
        accountant.compose(GaussianDpEvent(noise.multiplier), steps)
    assert 7.15 < accountant.get_epsilon(1e-5) <= 7.2 + 1e-3
    lines = (hospital.store_folder / "audit.jsonl").read_text().splitlines()
    rounds = [entry["round"] for entry in map(json.loads, lines) if entry["event"] == "answer"]
    assert rounds == sorted([*range(rounds[-1] + 1), 2, 6])

    # A lost site that comes back gets the model, and has paid only for what it answered.
    late, reached = trial.hospitals["E"], trial.coordinator.milestones(lost.agreement)
    assert reached.released == tuple("ABC")
    with closing(SiteGate(late)) as gate:
        app = build_client_app(print, on_farewell=lambda _, f: finish(late, gate.disk, f))
        ending = Run(trial.coordinator, late.agreement, StatusWriter(trial.folder, ""))
        ending.release(LocalGrid({100: app}), {"E": 100})
    assert model_difference(late.results / "model", out / "model") == 0
    assert only_run(late) == lost


def test_a_loss_in_the_last_release_is_not_safe_and_says_what_it_would_cost(trial):
    with pytest.raises(Silent):
        run(trial, "ABCDE", lambda header: header["stage"] == "calibration")
    with pytest.raises(MmsubError, match=r"from epsilon 7.2 to 7\.\d+.*epsilon 7.2 again"):
        run(trial, "ABCD", without=["E"])
    assert json.loads((run(trial, "ABCDE") / "run.json").read_text())["lost_at_round"] == {}


def test_too_few_sites_do_not_go_on(trial):
    lose(trial, "ABCDE", 3)
    with pytest.raises(MmsubError, match=r"cannot go on without C, D, E\. Only 2 of the sites"):
        run(trial, "AB", without=list("CDE"))


def test_a_coordinator_that_does_not_make_up_for_the_round_is_stopped(trial, monkeypatch):
    lose(trial, "ABCDE", 5)
    monkeypatch.setattr(Attendance, "_extra_noise", lambda self, repeated: 1)
    with pytest.raises(MmsubError, match=r"\(BUDGET\)"):
        run(trial, "ABCD", without=["E"])
    assert only_run(trial.hospitals["A"]).epsilon < 7.2


def test_a_finished_round_is_not_answered_again_for_fewer_sites(trial):
    lose(trial, "ABCDE", 5)
    for path in trial.coordinator.folder.glob("totals/*/4-*"):
        path.unlink()
    with pytest.raises(MmsubError, match=r"\(SITES\)"):
        run(trial, "ABCD", without=["E"])
