"""A consortium's year, with each party a process of its own, TLS, and the default policies."""

import json
import shutil

import httpx
import pytest

from benchmarks._consortium import (
    COORDINATOR,
    StandingConsortium,
    free_port,
    model_difference,
    wait_until,
)
from benchmarks._synthetic import STUDY, write_hospital, write_hospitals
from mmsub._util.errors import MmsubError
from mmsub.privacy.accounting import gaussian_epsilon, gaussian_mu
from mmsub_client.gate.store import read_ledger
from mmsub_client.hospital import Hospital
from tests.deployment.test_runs import mmsub

PATIENTS, NEWCOMERS = 100, 60


@pytest.fixture
def year(tmp_path):
    data = write_hospitals(tmp_path, "ABCDE", PATIENTS)
    with StandingConsortium(tmp_path, STUDY, data, overrides=None, policy={}) as consortium:
        yield consortium


def test_a_year(year):
    year.start_all()
    survey(year)
    model = train_while_hospitals_fail(year)
    join(year)
    validate(year, model)
    nodes = {name: year.processes[name] for name in "ABCDF"}
    decline(year)
    train_on_new_patients_after_a_restart(year, model)
    fetch_again(year, model)
    assert all(year.processes[name] is node and node.poll() is None for name, node in nodes.items())
    assert {name: year.starts[name] for name in "ABCDF"} == {**dict.fromkeys("ACDF", 1), "B": 2}
    for name, hospital in year.hospitals.items():
        assert_ledger_matches_audit_log(hospital)
        assert "Traceback" not in year.log(name)
    assert "DEMO" not in year.log(COORDINATOR)


def propose(year, *options):
    mmsub("server", "propose", "--folder", year.coordinator.folder, *options)
    return year.coordinator.agreement


def client(year, name, *arguments):
    return mmsub("client", *arguments, "--folder", year.hospitals[name].folder)


def job_at_coordinator(year, agreement):
    jobs = year.coordinator.overview().jobs
    return next(job for job in jobs if job.fingerprint == agreement.fingerprint)


def read(path):
    return json.loads(path.read_text())


def survey(year):
    agreement = propose(year, "--job", "survey")
    fingerprint, members = agreement.fingerprint, agreement.members_fingerprint
    year.received(fingerprint, "ABCDE")
    assert f"{fingerprint[:12]}" in client(year, "A", "proposals")
    with pytest.raises(MmsubError, match="mmsub client confirm"):
        client(year, "A", "approve", fingerprint[:12], "--fingerprint", fingerprint)
    with pytest.raises(MmsubError, match="Nothing is confirmed"):
        client(year, "A", "confirm")
    for name in "ABCD":
        assert members in client(year, name, "confirm", "--fingerprint", members)
        client(year, name, "approve", fingerprint[:12], "--fingerprint", fingerprint)
    expected = {**dict.fromkeys("ABCD", "approved"), "E": "waiting"}
    wait_until(lambda: job_at_coordinator(year, agreement).decisions == expected)
    assert all("Nothing has left" in hospital.audit() for hospital in year.hospitals.values())

    year.approve(agreement, "E")
    found = read(year.ended(agreement) / "survey.json")
    assert abs(found["total"] - 5 * PATIENTS) < 5 * found["margin"]
    assert found["features"]["assay"] == 4
    results = year.hospitals["A"].results
    ended = f"{fingerprint[:12]} has ended. The results are in {results}."
    wait_until(lambda: ended in year.log("A"))
    assert (results / "report.html").exists()


def train_while_hospitals_fail(year):
    agreement, coordinator = propose(year), year.coordinator
    year.received(agreement.fingerprint, "ABCDE")
    for hospital in year.hospitals.values():
        # The keys are confirmed already.
        hospital.approve(hospital.review(agreement.fingerprint), agreement.fingerprint)
    journal = coordinator.folder / "totals" / agreement.fingerprint[:12]
    wait_until(lambda: any(journal.glob("1-*")))
    year.kill("B")
    wait_until(lambda: coordinator.status().awaited == ("B",))
    resumed = coordinator.status().round + 1
    year.start("B")
    wait_until(lambda: any(journal.glob(f"{resumed}-*")))
    year.kill("E")
    # With the default deadline, the test would now wait for an hour.
    year.kill(COORDINATOR)
    year.start(COORDINATOR, "--deadline", "10")

    out = year.ended(agreement, "ABCD")
    assert read(out / "run.json")["lost_at_round"].keys() == {"E"}
    for name in "ABCD":
        hospital = year.hospitals[name]
        assert model_difference(hospital.results / "model", out / "model") == 0
        _, run = read_ledger(hospital.store_folder).runs
        assert run.mu == pytest.approx(gaussian_mu(7.2, 1e-5), rel=0.002)
        assert run.epsilon <= 7.2
    assert read_ledger(year.hospitals["E"].store_folder).runs[-1].epsilon < 7
    assert "Lost on the way: E" in mmsub("server", "models", "--folder", coordinator.folder)
    wait_until((year.hospitals["A"].results / "report.html").exists)
    return out / "model"


def join(year):
    data, folder = write_hospital(year.folder / "data5", 5, PATIENTS), year.folder / "hospital5"
    year.hospitals["F"] = Hospital.init(
        folder, year.coordinator.invitation_file, name="F", data=data
    )
    year.start("F")
    year.coordinator.remove("E")
    year.coordinator.add(year.hospitals["F"].card_file)


def validate(year, model):
    agreement = propose(year, "--job", "validate", "--model", model)
    year.received(agreement.fingerprint, "A")
    (objection,) = year.hospitals["A"].review(agreement.fingerprint).objections
    assert "has not confirmed these members" in objection
    year.approve(agreement)
    found = read(year.ended(agreement) / "metrics.json")
    assert found["sites"] == list("ABCDF")
    assert found["figures"]["all available"]["accuracy"] > 0.6
    # The three default jobs have fitted into the default budget, for every patient.
    assert sum(found["patients"]["any"].values()) > 2 * PATIENTS
    assert 7.9 < read_ledger(year.hospitals["A"].store_folder).epsilon <= 8


def decline(year):
    agreement = propose(year, "--job", "survey")
    year.received(agreement.fingerprint, "ABCDF")
    assert "epsilon_budget" in client(year, "C", "review", agreement.fingerprint[:12])
    client(year, "C", "decline", agreement.fingerprint[:12])
    year.approve(agreement, "F")
    wait_until(lambda: job_at_coordinator(year, agreement).state == "declined")
    assert "C: declined" in mmsub("server", "proposals", "--folder", year.coordinator.folder)
    mmsub("server", "withdraw", agreement.fingerprint[:12], "--folder", year.coordinator.folder)
    wait_until(lambda: not any(year.hospitals[name].overview().proposals for name in "CF"))


def train_on_new_patients_after_a_restart(year, model):
    year.kill(COORDINATOR)
    year.start(COORDINATOR, "--page", str(port := free_port()))
    for number, name in enumerate("ABCDEF"):
        if name != "E":
            write_hospital(year.folder / f"data{number}", number, PATIENTS + NEWCOMERS)
    agreement = propose(year, "--prior", model)
    year.approve(agreement)
    # Of the earlier patients, only F's have enough of their budget left.
    trained_on = sum(read(year.ended(agreement) / "run.json")["patients"].values())
    assert trained_on == pytest.approx(5 * NEWCOMERS + PATIENTS, abs=90)
    metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    assert 'mmsub_jobs{job="train",state="finished"} 2.0' in metrics
    assert 'mmsub_connected{party="F"} 1.0' in metrics


def fetch_again(year, model):
    hospital = year.hospitals["D"]
    first, _ = json.loads(client(year, "D", "status", "--json"))["jobs"][1::2]
    assert (first["study"], first["sites"], first["epsilon"]) == ("synthetic", list("ABCDE"), 7.2)
    assert first["model"] in client(year, "D", "models")
    before = hospital.audit()
    shutil.rmtree(first["model"])
    client(year, "D", "fetch", first["fingerprint"][:12])
    wait_until(lambda: not hospital.wanted)
    assert model_difference(hospital.folder / first["model"], model) == 0
    assert hospital.audit() == before


def assert_ledger_matches_audit_log(hospital):
    assert "The log is whole" in hospital.audit()
    lines = (hospital.store_folder / "audit.jsonl").read_text().splitlines()
    answers = [entry for entry in map(json.loads, lines) if entry["event"] in ("answer", "replay")]
    ledger = read_ledger(hospital.store_folder)
    assert {entry["agreement"] for entry in answers} == {run.agreement for run in ledger.runs}
    for run in ledger.runs:
        own = [entry for entry in answers if entry["agreement"] == run.agreement]
        # A kill can fall between the log's line and the ledger, before the answer leaves.
        if hospital.profile.name == "E" and own[-1]["round"] == run.rounds:
            own.pop()
        assert {entry["round"] for entry in own} == set(range(run.rounds))
        assert own[-1]["epsilon"] == run.epsilon == pytest.approx(gaussian_epsilon(run.mu, 1e-5))
    assert ledger.epsilon <= 8
