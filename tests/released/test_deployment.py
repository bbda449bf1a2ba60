"""A coordinator's folder and a hospital's, as the release left them after a private training."""

import json
import re
import shutil

import pytest

import mmsub
from mmsub_client.hospital import Hospital
from mmsub_server.coordinator import Coordinator
from tests.released.derived_keys import write_keys


def read(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def folder(released):
    folder = released("deployment")
    write_keys(folder / "north")
    # A hospital stores its data file's absolute path.
    profile = folder / "north" / "hospital.json"
    profile.write_text(json.dumps(read(profile) | {"data": str(folder / "data" / "north.yaml")}))
    return folder


@pytest.fixture
def hospital(folder):
    return Hospital(folder / "north")


@pytest.fixture
def coordinator(folder):
    return Coordinator(folder / "coordinator")


@pytest.fixture
def fingerprint(folder):
    return read(folder / "north" / "approval.json")["fingerprint"]


def test_both_sides_know_that_the_run_finished(coordinator, hospital, fingerprint):
    for party in (coordinator, hospital):
        status = str(party.status())
        assert fingerprint in status
        assert "finished" in status


def test_the_agreement_is_still_the_approved_one(folder, coordinator, hospital, fingerprint):
    review = hospital.review(folder / "coordinator" / "agreement.json")
    assert review.objections == []
    hospital.approve(review, fingerprint)
    assert coordinator.propose().fingerprint == fingerprint


def test_a_finished_run_is_not_run_again(folder, coordinator, hospital, fingerprint):
    # With no data here and no TLS key there, a new run fails before it opens a socket.
    shutil.rmtree(folder / "data")
    results = folder / "north" / "results" / fingerprint[:12]
    assert hospital.run() == results
    out = shutil.copytree(results, folder / "coordinator" / "results" / fingerprint[:12])
    milestones = folder / "coordinator" / "runs" / f"{fingerprint}.json"
    milestones.write_text(json.dumps(read(milestones) | {"out": str(out)}))
    assert coordinator.run() == out


def test_the_delivered_model_predicts_as_it_did(folder, fingerprint, assert_predicts):
    model = folder / "north" / "results" / fingerprint[:12] / "model"
    found = mmsub.predict(model, folder / "data" / "north.yaml")
    assert_predicts(found[:8], folder / "predictions.csv", 1e-7)


def test_an_invitation_and_a_card_still_enrol(folder, coordinator):
    card = folder / "north" / "card.json"
    stored = read(card)["site"]
    coordinator.remove("north")
    coordinator.add(card)
    assert read(folder / "coordinator" / "coordinator.json")["sites"]["north"] == stored
    Hospital.init(folder / "north", folder / "coordinator" / "invitation.json")
    assert stored.items() <= read(card)["site"].items()


def test_a_revoked_key_stays_revoked(folder, coordinator):
    with pytest.raises(mmsub.MmsubError, match="revoked"):
        coordinator.add(folder / "revoked_card.json")


def test_the_spent_epsilon_still_counts_against_the_budget(folder, coordinator, hospital):
    """5 of the hospital's 8 are spent."""

    def objections(epsilon):
        coordinator.propose(overrides={"privacy.epsilon": epsilon}, again=True)
        return hospital.review(folder / "coordinator" / "agreement.json").objections

    assert objections(2.9) == []
    assert "epsilon_budget" in " ".join(objections(3.2))


def test_the_audit_log_verifies_and_shows_all_that_left(folder, hospital):
    logbook = folder / "north" / "logbook"
    ledger, report = read(logbook / "ledger.json"), hospital.audit()
    (run,) = ledger["runs"]
    assert ledger["audit_hash"] in report
    entries = [json.loads(line) for line in (logbook / "audit.jsonl").read_bytes().splitlines()]
    assert len(entries) == ledger["audit_lines"] > 5
    assert all(entry["sha256"][:16] in report for entry in entries)
    # Each line has a running total too, so look past the last of them.
    summary = report.partition(ledger["audit_hash"])[2]
    assert re.search(rf"(epsilon|ε)\W+{run['epsilon']:.3f}", summary)


@pytest.mark.parametrize("line", [0, 3, -1])
def test_a_line_cut_from_the_audit_log_shows(line, folder, hospital):
    path = folder / "north" / "logbook" / "audit.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    del lines[line]
    path.write_bytes(b"".join(lines))
    with pytest.raises(mmsub.MmsubError, match="audit log"):
        hospital.audit()
