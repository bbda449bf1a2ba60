"""Whole studies, with each party a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks._consortium import (
    COORDINATOR,
    EXACT,
    Consortium,
    Processes,
    all_have,
    free_port,
    model_difference,
    split_data,
    wait_until,
)
from benchmarks.deployment import FIVE_HOSPITALS
from mmsub._util.errors import MmsubError
from mmsub.cli import build_app
from mmsub_client.gate.store import read_ledger
from mmsub_client.hospital import Hospital
from mmsub_server.coordinator import Coordinator
from mmsub_simulation.simulation import simulate


def mmsub(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_three_hospitals_get_the_simulations_model(consortium, simulated, caplog):
    coordinator = consortium.coordinator
    for party in ("A", "B", COORDINATOR):
        consortium.start(party)
    wait_until(lambda: coordinator.status().awaited == ("C",))
    assert "Stage: roll call\nWaiting for: C" in mmsub(
        "server", "status", "--folder", coordinator.folder
    )
    waiting = consortium.hospitals["A"]
    wait_until(lambda: waiting.status().awaited == ("the coordinator",))
    with pytest.raises(MmsubError, match="already running"):
        waiting.run()

    consortium.start("C")
    assert all_have(consortium, consortium.finish(), simulated)
    assert "Stage: finished" in mmsub("client", "status", "--folder", waiting.folder)
    assert "The log is whole" in mmsub("client", "audit", "--folder", waiting.folder)
    assert not list(waiting.store_folder.glob("answers/*"))
    # Run again, both sides say where the results are, and need no network.
    assert waiting.run() == waiting.results
    assert "approved is over" in caplog.text
    report = waiting.results / "report.html"
    assert report.exists() and str(report) in mmsub("client", "run", "--folder", waiting.folder)
    assert "Model: " in mmsub("server", "run", "--folder", coordinator.folder)
    with pytest.raises(MmsubError, match="Copy them from there"):
        coordinator.run(coordinator.folder / "elsewhere")
    (coordinator.folder / "results").rename(coordinator.folder / "moved")
    with pytest.raises(MmsubError, match="not there now"):
        coordinator.run()


def test_the_commands_with_every_default_train_privately(tmp_path, synthetic_files, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study, data = synthetic_files
    sites, _ = split_data(data, dict.fromkeys("ABC", ("cnv", "clinical")), tmp_path)
    address = f"127.0.0.1:{free_port()}"
    mmsub("server", "init", study, "--address", address, "--set", "modalities.image.optional=true")
    for name, file in sites.items():
        options = ["--name", name, "--data", file, "--folder", name]
        mmsub("client", "init", "coordinator/invitation.json", *options)
    mmsub("server", "add", *(f"{name}/card.json" for name in sites))
    fingerprint = mmsub("server", "propose").split()[-1]
    for name in sites:
        approve = ["client", "approve", "coordinator/agreement.json", "--folder", name]
        with pytest.raises(MmsubError, match="Nothing is approved"):
            mmsub(*approve)
        assert "epsilon 7.2" in " ".join(mmsub(*approve, "--fingerprint", fingerprint).split())

    hospitals = {name: Hospital(name) for name in sites}
    with Processes(tmp_path, Coordinator("coordinator"), hospitals, address) as processes:
        processes.start_all()
        assert all_have(processes, model := processes.finish(), model)
    for hospital in hospitals.values():
        assert 7.1 < read_ledger(hospital.store_folder).epsilon <= 7.2
    Coordinator("coordinator").propose(again=True)
    assert "epsilon_budget" in hospitals["A"].review("coordinator/agreement.json").objections[0]


def test_a_private_run_survives_each_kind_of_fault():
    # In a process of its own, because it forks.
    command = [sys.executable, "-m", "benchmarks", "crashes", "--faults", "10"]
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert found["epsilon"] == 8 and found["sound_runs"] == found["runs"] > 0
    assert set(found["faults"].values()) == {2}


def test_revoking_a_site_stops_a_run_that_includes_it(consortium):
    consortium.start(COORDINATOR)
    wait_until(lambda: consortium.coordinator.status().awaited)
    consortium.coordinator.revoke("C")
    assert consortium.processes[COORDINATOR].wait(60) == 1
    assert "Error: 'C' is revoked" in consortium.log(COORDINATOR)


def test_tcga_brca_over_five_hospitals_gets_the_simulations_model(tmp_path, shared_data):
    sites, together = split_data(shared_data / "tcga_brca" / "data.yaml", FIVE_HOSPITALS, tmp_path)
    simulate("tcga_brca", together, tmp_path / "simulated")
    with Consortium(tmp_path, "tcga_brca", sites) as consortium:
        consortium.start_all()
        assert all_have(consortium, consortium.finish(), tmp_path / "simulated" / "model")


def test_a_network_trains_across_real_hospitals(tmp_path, study, sites, split):
    """A site knows only the questions that loading its study brings in."""
    network = {"modalities.clinical.model": {"kind": "mlp", "hidden": [8], "rounds": 2}}
    simulate(study, split[1], tmp_path / "simulated", overrides=network)
    with Consortium(tmp_path, study, sites, overrides=EXACT | network) as consortium:
        consortium.start_all()
        assert model_difference(consortium.finish(), tmp_path / "simulated" / "model") < 1e-3
