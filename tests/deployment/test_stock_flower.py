"""`flwr run` on Flower's own runtimes. The real ones take minutes: `.ci/stock-flower` runs them."""

import importlib.util
import os
import random
import socket
import tomllib

import pytest
from flwr.app import Context, RecordDict

from benchmarks._consortium import Consortium, all_have, model_difference, split_data
from benchmarks._stock import APPS, environment, flwr, start_stock, wait_for_port
from mmsub.jobs.train.stages import train
from mmsub.settings import read_yaml
from mmsub.study import load_study
from mmsub.trained.model_folder import load_model
from mmsub_server.federation import Federation
from mmsub_simulation import ray_apps
from mmsub_simulation.grid import LocalGrid
from mmsub_simulation.simulation import simulate

slow = pytest.mark.skipif(
    not os.environ.get("MMSUB_STOCK_FLOWER"), reason="takes minutes: run .ci/stock-flower"
)


@pytest.mark.parametrize("app", ["deployment", "simulation"])
def test_the_apps_load_and_build(app, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = tomllib.loads((APPS / app / "pyproject.toml").read_text())
    for kind, reference in project["tool"]["flwr"]["app"]["components"].items():
        module, name = reference.split(":")
        assert type(getattr(importlib.import_module(module), name)).__name__.lower() == kind
    flwr(tmp_path, "build", "--app", APPS / app)
    assert list(tmp_path.glob("*.fab"))


def train_on_two_workers(study, data, monkeypatch):
    workers = [ray_apps._gates.__wrapped__(study, str(data), 1) for _ in range(2)]
    generator = random.Random(0)
    monkeypatch.setattr(ray_apps, "_gates_of", lambda context: generator.choice(workers))

    def node(partition):
        context = Context(1, 100 + partition, {"partition-id": partition}, RecordDict(), {})
        return lambda message, _: ray_apps.client(message, context)

    grid = LocalGrid({100 + partition: node(partition) for partition in range(3)})
    federation = Federation(grid, workers[0][0].agreement)
    federation.call_roll()
    return train(federation)


def test_any_of_rays_workers_can_take_a_sites_next_message(study, split, simulated, monkeypatch):
    outcome = train_on_two_workers(study, split[1], monkeypatch)
    assert outcome.model.fusion.digest == load_model(simulated).fusion.digest


def test_rays_workers_keep_every_patient_in_a_private_run(study, split, monkeypatch):
    outcome = train_on_two_workers(load_study(study, {"privacy.epsilon": 8}), split[1], monkeypatch)
    patients = sum(len(g.site.cohort) for g in ray_apps._gates_of(None))
    assert outcome.training.inventory.classes.sum() == pytest.approx(patients, rel=0.25)


@slow
def test_a_stock_superlink_and_supernodes_get_the_simulations_model(synthetic_files, tmp_path):
    # Each message starts a process. Strong penalties converge in few round trips.
    holdings = {"A": ("clinical", "image"), "B": ("clinical",)}
    study = read_yaml(synthetic_files[0]) | {"fusion": {"penalty": 1e4, "shrink": 1e4}}
    study["modalities"] = {
        name: study["modalities"][name] | {"model": {"penalties": [1e4]}} for name in holdings["A"]
    }
    sites, together = split_data(synthetic_files[1], holdings, tmp_path / "split")
    simulate(study, together, tmp_path / "simulated")
    with Consortium(tmp_path, study, sites) as consortium:
        config = f"coordinator='{consortium.coordinator.folder}'"
        log = flwr(start_stock(consortium), "run", APPS / "deployment", "-c", config, "--stream")
    assert "The results are in" in log, log
    (model,) = consortium.coordinator.folder.glob("results/*/model")
    assert all_have(consortium, model, tmp_path / "simulated" / "model")


@slow
def test_ray_gets_the_simulations_model(consortium, study, split, simulated, tmp_path):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray calls out: run this in a network namespace with only loopback")
    assert importlib.util.find_spec("ray"), "install the ray extra"
    home, (host, port) = tmp_path / "flwr", consortium.listen.split(":")
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "ray"\n[superlink.ray]\naddress = "{host}:{port}"\n'
        "insecure = true\n"
    )
    superlink = ["flower-superlink", "--simulation", "--insecure", "--host", host, "--port", port]
    consortium.spawn("SuperLink", superlink, RAY_USAGE_STATS_ENABLED="0", **environment(home))
    wait_for_port(int(port))
    config = f"study='{study}' data='{split[1]}' out='{tmp_path / 'out'}'"
    nodes = ["--federation-config", "num-supernodes=3 client-resources-num-cpus=1"]
    log = flwr(home, "run", APPS / "simulation", "-c", config, *nodes, "--stream")
    assert "The results are in" in log, log
    assert model_difference(tmp_path / "out" / "model", simulated) == 0
