"""Seconds for one round: three sites, TLS, loopback, the same array down and up, no training.

Ours is the whole path, with masks, the stored answer, the ledger and the audit log. The peers only
echo. The first round of each size is left out, and the figure is the median of the others.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._consortium import THREE_HOSPITALS, Consortium, free_port, split_data
from benchmarks._rounds_ours import Echo
from benchmarks._stock import flwr, start_stock
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import ask
from mmsub_server.federation import Federation
from mmsub_server.launcher import open_link
from mmsub_simulation.synthetic.study import write_study

SMALL, LARGE = 800, 25_000_000
HERE = Path(__file__).parent
# Seconds between FLARE's requests for a task, and between its checks of one. None is its default.
FLARE_INTERVALS = {"default": None, "tuned_100ms": 0.1, "tuned_10ms": 0.01}


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks rounds", description=__doc__)
    parser.add_argument("--flare-python", help="a Python with nvflare; by default one is installed")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        flare_python = options.flare_python or _install_flare(folder / "nvflare")
        study, data = write_study(folder / "synthetic")
        sites, _ = split_data(data, THREE_HOSPITALS, folder)
        times = {"mmsub": _ours(Consortium(folder / "ours", study, sites))}
        times |= _flare(flare_python, folder / "flare")
        times["stock_flower"] = _stock(Consortium(folder / "stock", study, sites))
    small, large = (
        {name: statistics.median(t[size][1:]) for name, t in times.items() if size in t}
        for size in (str(SMALL), str(LARGE))
    )
    tuned = min(seconds for name, seconds in small.items() if name.startswith("flare"))
    return {
        "small_seconds": small,
        "25_mb_seconds": large,
        "ratio_to_stock_flower": small["stock_flower"] / small["mmsub"],
        "ratio_at_25_mb_to_flare_default": large["flare_default"] / large["mmsub"],
        "ratio": tuned / small["mmsub"],
    }


def _ours(consortium: Consortium) -> dict[str, list[float]]:
    agreement, times = consortium.coordinator.agreement, defaultdict(list)
    with consortium, open_link(consortium.coordinator, agreement.sites, consortium.listen) as grid:
        for name, hospital in consortium.hospitals.items():
            command = [sys.executable, "-m", "benchmarks._rounds_ours", str(hospital.folder)]
            consortium.spawn(name, command)
        federation = Federation(grid, agreement, nodes=grid.nodes)
        federation.call_roll()
        for size in [SMALL] * 21 + [LARGE] * 6:
            values = np.random.default_rng().random(size // 8)
            started = time.perf_counter()
            total = federation.run("echo", ask(Echo(values=ArrayBundle({"x": values}))))["x"]
            times[str(size)].append(time.perf_counter() - started)
            assert np.allclose(total, len(agreement.sites) * (values + 1))
    return times


def _install_flare(folder: Path) -> str:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin" / "pip", "install", "-q", "nvflare~=2.9.0", "numpy"], check=True)
    return str(folder / "bin" / "python")


def _flare(python: str, folder: Path) -> dict[str, dict[str, list[float]]]:
    folder.mkdir()
    plan = {
        f"flare_{name}": {
            "interval": interval,
            "rounds": [[SMALL, 11 if interval else 5], [LARGE, 5]],
        }
        for name, interval in FLARE_INTERVALS.items()
    }
    command = [python, "-P", str(HERE / "_rounds_flare.py"), str(folder), str(free_port())]
    return json.loads(subprocess.check_output([*command, json.dumps(plan)]).splitlines()[-1])


def _stock(consortium: Consortium) -> dict[str, list[float]]:
    app, out = consortium.folder / "echo", consortium.folder / "times.json"
    app.mkdir()
    shutil.copy(HERE / "_rounds_stock.py", app / "echo_app.py")
    (app / "pyproject.toml").write_text(
        '[project]\nname = "echo"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "mmsub"\n'
        '[tool.flwr.app.components]\nserverapp = "echo_app:server"\nclientapp = "echo_app:client"\n'
        f'[tool.flwr.app.config]\nrounds = "[[{SMALL}, 4]]"\nout = "{out}"\n'
    )
    with consortium:
        log = flwr(start_stock(consortium), "run", app, "--stream")
    if not out.exists():
        raise RuntimeError(log)
    return json.loads(out.read_text())
