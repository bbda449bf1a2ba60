"""A private run over real folders that are damaged, deleted, restored or full."""

import errno
import json
import shutil
from contextlib import ExitStack, closing, nullcontext

import numpy as np
import pytest

from benchmarks._consortium import model_difference
from benchmarks._forks import warm_up
from benchmarks._trial import Trial
from benchmarks.crashes import enrol
from mmsub._util.errors import MmsubError
from mmsub.deployment.farewell import Farewell
from mmsub.federation import fixed_point
from mmsub.federation.agreement import Agreement
from mmsub_client.client_app import build_client_app
from mmsub_client.folder import Approval
from mmsub_client.gate.store import DiskStore, StoreError, ledger_files, read_ledger
from mmsub_client.site_gate import SiteGate, finish
from mmsub_simulation.grid import LocalGrid
from tests.deployment.test_runs import mmsub

OFFICER = {"officer": "Security", "reason": "A disk failed"}


class Stop(Exception):
    pass


def run(trial, rounds=None):
    """Fresh gates answer so many rounds, or all. Returns A's replies."""
    replies = []

    def app_of(hospital):
        gate = stack.enter_context(closing(SiteGate(hospital)))
        if hospital is trial.hospitals["A"]:
            reply = gate.reply

            def tapped(frames):
                # The roll call comes first.
                if rounds is not None and len(replies) > rounds:
                    raise Stop
                replies.append(reply(frames))
                return replies[-1]

            gate.reply = tapped
        return build_client_app(
            lambda _: gate,
            on_farewell=lambda _, frames: finish(hospital, gate.disk, frames),
            stop_on=(Stop, StoreError),
        )

    with ExitStack() as stack, pytest.raises(Stop) if rounds else nullcontext():
        grid = LocalGrid(dict(enumerate(map(app_of, trial.hospitals.values()), 100)))
        trial.coordinator.run(open_grid=lambda *_: nullcontext(grid))
    return replies


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """Three rounds are answered. `backup` is A's folder after two."""
    consortium = enrol(tmp_path_factory.mktemp("begun"))
    run(consortium, 2)
    consortium.backup = shutil.copytree(consortium.hospitals["A"].folder, consortium.folder / "old")
    consortium.replies = run(consortium, 3)
    return consortium


@pytest.fixture(scope="module")
def finished(begun, tmp_path_factory):
    trial = Trial(begun, tmp_path_factory.mktemp("finished"), {})
    run(trial)
    return trial


@pytest.fixture
def trial(begun, tmp_path):
    return Trial(begun, tmp_path, {})


@pytest.fixture
def hospital(trial):
    return trial.hospitals["A"]


def spent(hospital):
    return read_ledger(hospital.store_folder).epsilon


def flip(path, position=-20):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def restore(backup, folder):
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)


def test_any_flipped_bit_or_missing_answer_shows_in_the_total():
    answers = [fixed_point.encode([np.array([1.5, -2, site])], sites=3) for site in range(3)]
    assert fixed_point.decode(sum(answers), sites=3).tolist() == [4.5, -6, 3]
    flips = [np.eye(4, dtype=np.uint64)[word] << bit for word in range(4) for bit in range(64)]
    for total in (sum(answers[1:]), *((answers[0] ^ f) + answers[1] + answers[2] for f in flips)):
        with pytest.raises(OverflowError):
            fixed_point.decode(total, sites=3)


def test_a_damaged_stored_answer_is_computed_again_at_no_cost(begun, trial, hospital, caplog):
    before = spent(hospital)
    *_, lost, damaged = sorted(hospital.store_folder.glob("answers/*/*"))
    lost.unlink()
    flip(damaged)
    assert run(trial, 3) == begun.replies
    assert caplog.text.count("lost or damaged") == 2
    assert spent(hospital) == before


def test_a_damaged_answer_that_comes_out_otherwise_is_not_sent(trial, hospital, monkeypatch):
    flip(max(hospital.store_folder.glob("answers/*/*")))
    encode = fixed_point.encode
    monkeypatch.setattr(
        fixed_point, "encode", lambda values, **options: encode(values, **options) + 1
    )
    with pytest.raises(MmsubError, match="ALREADY_ANSWERED"):
        run(trial)


@pytest.mark.parametrize("fault", ["deleted", "restored", "ledger", "copy", "log"])
def test_a_site_stops_without_its_ledger_until_an_officer_recovers(begun, trial, hospital, fault):
    folder, before = hospital.store_folder, spent(hospital)
    {
        "deleted": lambda: shutil.rmtree(folder),
        "restored": lambda: restore(begun.backup / "logbook", folder),
        "ledger": lambda: flip(ledger_files(folder)[0]),
        "copy": lambda: flip(ledger_files(folder)[1]),
        "log": lambda: flip(folder / "audit.jsonl"),
    }[fault]()
    for refused in (hospital.run, hospital.audit):
        with pytest.raises(MmsubError, match="mmsub client recover"):
            refused()
    with pytest.raises(MmsubError, match="at least"):
        hospital.recover(**OFFICER, spent=0)
    options = ["--officer", "Security", "--reason", "A disk failed", "--folder", hospital.folder]
    assert f"{before:.3f}" in mmsub("client", "recover", *options)
    assert f"'Security' set the spent epsilon at {before:.3f}" in hospital.audit()
    assert run(trial, 3) == begun.replies
    assert spent(hospital) == before > 0

    restore(begun.hospitals["A"].store_folder, folder)
    with pytest.raises(MmsubError, match="ledger is old"):
        hospital.audit()


def test_with_no_ledger_left_the_officer_states_what_is_spent(trial, hospital):
    for path in ledger_files(hospital.store_folder):
        flip(path)
    with pytest.raises(MmsubError, match="Add --spent"):
        hospital.recover(**OFFICER)
    assert hospital.recover(**OFFICER, spent=8) == 8
    assert hospital.end_mark.exists()
    trial.coordinator.propose(again=True)
    assert "epsilon_budget" in hospital.review(trial.coordinator.agreement_file).objections[0]


def test_a_finished_run_shows_that_a_ledger_without_a_copy_was_deleted(finished, tmp_path):
    folder = shutil.copytree(finished.hospitals["A"].folder, tmp_path / "A") / "logbook"
    ledger_files(folder)[1].unlink()
    shutil.rmtree(folder)
    with pytest.raises(MmsubError, match="was removed"):
        DiskStore(folder)


def test_a_site_that_was_rolled_back_gives_the_very_same_bytes(begun, trial, hospital):
    before = spent(hospital)
    restore(begun.backup, hospital.folder)
    assert run(trial, 3) == begun.replies
    assert spent(hospital) == before


def test_a_round_past_the_ledger_charges_the_study_in_full(begun, trial, hospital, monkeypatch):
    restore(begun.backup, hospital.folder)
    with monkeypatch.context() as patch:
        # As from a coordinator that went on while the site was restored.
        patch.setattr("mmsub_server.federation.Federation.call_roll", skipping_to(3))
        with pytest.raises(MmsubError, match=r"A did not answer \(BEHIND\)"):
            run(trial)
    assert spent(hospital) == pytest.approx(8)
    assert run(trial, 3) == begun.replies
    assert spent(hospital) == pytest.approx(8)
    assert "counts in full" in hospital.audit()


def skipping_to(number):
    def call_roll(federation):
        federation.nodes = {"A": 100, "B": 101, "C": 102}
        federation._site_of = {node: site for site, node in federation.nodes.items()}
        federation.rounds = number

    return call_roll


def test_nothing_leaves_while_the_disk_is_full(begun, trial, hospital, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with closing(DiskStore(hospital.store_folder)) as store:
        with monkeypatch.context() as patch:
            patch.setattr("mmsub_client.gate.store.write_durably", full)
            with pytest.raises(StoreError, match="No space left"):
                store.record(lambda: {"agreement": "", "event": "gap"})
        with pytest.raises(StoreError, match="No space left"):
            store.record(dict)
    assert run(trial, 3) == begun.replies


def test_a_full_disk_anywhere_in_a_round_stops_the_node(trial, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("mmsub_client.gate.gate.Gate.reply", full)
    with pytest.raises(StoreError, match="No space left"):
        run(trial)


def test_answers_go_when_another_agreement_is_approved(begun, trial, hospital):
    hospital.policy_file.write_text("epsilon_budget: 16")
    first = shutil.copy(trial.coordinator.agreement_file, trial.folder / "first.json")
    trial.coordinator.propose(again=True)
    for file in (trial.coordinator.agreement_file, first):
        review = hospital.review(file)
        hospital.approve(review, review.agreement.fingerprint)
        assert not list(hospital.store_folder.glob("answers/*"))
    # Approving the other was a slip, which must not cost the first its budget.
    shutil.copy(first, trial.coordinator.agreement_file)
    assert run(trial, 3) == begun.replies


def test_a_changed_record_of_the_run_is_refused(trial):
    (path,) = trial.coordinator.folder.glob("runs/*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sites": []}))
    with pytest.raises(MmsubError, match="does not match its digest"):
        trial.coordinator.run()


def test_a_model_that_comes_with_the_farewell_must_be_the_approved_one(finished, hospital):
    model = finished.hospitals["A"].model
    reused = dict.fromkeys(model.modalities, "0" * 64)
    agreement = Agreement(**dict(hospital.agreement.model_dump(), reused=reused))
    hospital.keep_approval(Approval(fingerprint=agreement.fingerprint, agreement=agreement))
    farewell = Farewell(agreement=agreement.fingerprint, sites=(), rounds=0, contributors=())
    refused = pytest.raises(MmsubError, match="not the one that was approved")
    with closing(DiskStore(hospital.store_folder)) as store, refused:
        finish(hospital, store, farewell.naming(model).frames(model))
    assert hospital.model is None


def test_a_site_keeps_its_answers_until_its_model_is_on_disk(trial, hospital, monkeypatch, caplog):
    def lose_the_model(own, store, frames, finish=finish):
        if own is hospital:
            shutil.rmtree(own.results, ignore_errors=True)
            frames = frames[:1]
        finish(own, store, frames)

    monkeypatch.setitem(globals(), "finish", lose_the_model)
    run(trial)
    assert "have not confirmed that they have it: A." in caplog.text
    for own in trial.hospitals.values():
        assert own.end_mark.exists() == (own is not hospital)
        assert any(own.store_folder.glob("answers/*")) == (own is hospital)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("fault", ["lost", "damaged", "restored"])
def test_a_model_is_delivered_again_at_no_cost(begun, finished, tmp_path, fault):
    warm_up()
    with closing(Trial(finished, tmp_path, {})) as trial:
        hospital = trial.hospitals["A"]
        {
            "lost": lambda: shutil.rmtree(hospital.results),
            "damaged": lambda: flip(hospital.results / "model" / "fusion.safetensors"),
            "restored": lambda: restore(begun.backup, hospital.folder),
        }[fault]()
        trial.start("A")
        trial.deliver()
        trial.wait_until(lambda: False)
    original = finished.hospitals["A"]
    assert model_difference(hospital.results / "model", original.results / "model") == 0
    assert not trial.sent("A")
    assert spent(hospital) == pytest.approx(spent(original), abs=0.01)
    assert spent(hospital) >= spent(original)
