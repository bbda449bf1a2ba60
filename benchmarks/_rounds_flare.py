"""Rounds on NVIDIA FLARE. This runs in FLARE's own environment, and is also its job's code.

Usage: python _rounds_flare.py FOLDER PORT PLAN, where PLAN is JSON: each setting's name, its
interval, and its numbers of weights and rounds. The last line printed is JSON with the times.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from nvflare.apis.controller_spec import Task
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.executor import Executor
from nvflare.apis.impl.controller import Controller

SITES = ["site-1", "site-2", "site-3"]
ADMIN = "admin@example.org"


class Echo(Executor):
    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        return DXO(DataKind.WEIGHTS, {"x": from_shareable(shareable).data["x"] + 1}).to_shareable()


class Rounds(Controller):
    def __init__(self, weights, rounds, out, task_check_period=0.2):
        super().__init__(task_check_period=task_check_period)
        self.weights, self.rounds, self.out = weights, rounds, out

    def start_controller(self, fl_ctx):
        pass

    def stop_controller(self, fl_ctx):
        pass

    def control_flow(self, abort_signal, fl_ctx):
        times = []
        for _ in range(self.rounds):
            values = np.random.default_rng().random(self.weights, np.float32)
            started = time.perf_counter()
            task = Task("echo", DXO(DataKind.WEIGHTS, {"x": values}).to_shareable())
            self.broadcast_and_wait(task, fl_ctx, targets=SITES, min_responses=len(SITES))
            total = sum(from_shareable(one.result).data["x"] for one in task.client_tasks)
            times.append(time.perf_counter() - started)
            assert np.allclose(total, len(SITES) * (values + 1))
        Path(self.out).write_text(json.dumps(times))


def provision(folder, port):
    members = [
        {"name": "localhost", "type": "server", "fed_learn_port": port},
        *({"name": site, "type": "client"} for site in SITES),
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
    ]
    builders = ["workspace.Workspace", "static_file.StaticFile", "cert.Cert", "signature.Signature"]
    project = {
        "api_version": 3,
        "name": "rounds",
        "description": "benchmark",
        "participants": [{**member, "org": "org"} for member in members],
        "builders": [{"path": f"nvflare.lighter.impl.{b}Builder", "args": {}} for b in builders],
    }
    (folder / "project.yml").write_text(json.dumps(project))
    command = [Path(sys.executable).with_name("nvflare"), "provision", "-p", "project.yml"]
    subprocess.run([*command, "-w", "kits"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return folder / "kits" / "rounds" / "prod_00"


def start(kits, name):
    side = "server" if name == "localhost" else "client"
    command = [sys.executable, "-m", f"nvflare.private.fed.app.{side}.{side}_train"]
    command += ["-m", kits / name, "-s", f"fed_{side}.json", "--set", "secure_train=true"]
    command += ["org=org", "config_folder=config", *([f"uid={name}"] if side == "client" else [])]
    with (kits / f"{name}.log").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)


def write_job(job, setting):
    (job / "app" / "config").mkdir(parents=True)
    (job / "app" / "custom").mkdir()
    shutil.copy(__file__, job / "app" / "custom" / "echo_job.py")
    arguments = {key: setting[key] for key in ("weights", "rounds")}
    arguments["out"] = str(job / "times.json")
    server = {"format_version": 2, "components": []}
    if interval := setting["interval"]:
        server["server"] = {"task_request_interval": interval}
        arguments["task_check_period"] = interval
    server["workflows"] = [{"id": "rounds", "path": "echo_job.Rounds", "args": arguments}]
    executors = [{"tasks": ["echo"], "executor": {"path": "echo_job.Echo", "args": {}}}]
    files = {
        "app/config/config_fed_server.json": server,
        "app/config/config_fed_client.json": {"format_version": 2, "executors": executors},
        "meta.json": {"name": job.name, "deploy_map": {"app": ["@ALL"]}, "min_clients": len(SITES)},
    }
    for name, content in files.items():
        (job / name).write_text(json.dumps(content))


def main(folder, port, plan):
    from nvflare.fuel.flare_api.flare_api import new_secure_session

    kits = provision(folder, port)
    processes = [start(kits, name) for name in ("localhost", *SITES)]
    try:
        session = new_secure_session(ADMIN, str(kits / ADMIN), timeout=120)
        times = {}
        for name, setting in plan.items():
            write_job(folder / name, setting)
            session.monitor_job(session.submit_job(str(folder / name)), timeout=600)
            times[name] = json.loads((folder / name / "times.json").read_text())
        session.close()
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
    print(json.dumps(times))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))
