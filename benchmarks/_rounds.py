"""Timing rounds that only echo an array: three sites, TLS and loopback, in mmsub and in FLARE."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks._consortium import THREE_HOSPITALS, Consortium, free_port, split_data
from benchmarks._flare import add_flare_option, flare_python
from benchmarks._rounds_ours import Echo
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import ask
from mmsub_server.federation import Federation
from mmsub_server.launcher import open_link
from mmsub_simulation.synthetic.study import write_study


def flare_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks {name}", description=description)
    add_flare_option(parser)
    return parser


def typical(seconds: Sequence[float]) -> float:
    """The median, without the first round."""
    return round(statistics.median(seconds[1:]), 4)


def three_hospitals(folder: Path) -> Consortium:
    study, data = write_study(folder / "synthetic")
    sites, _ = split_data(data, THREE_HOSPITALS, folder)
    return Consortium(folder / "consortium", study, sites)


def time_ours(folder: Path, *, weights: int, rounds: int) -> list[float]:
    """The whole path, with masks, the stored answer, the ledger and the audit log."""
    consortium, seconds = three_hospitals(folder), []
    agreement = consortium.coordinator.agreement
    with consortium, open_link(consortium.coordinator, agreement.sites, consortium.listen) as grid:
        for name, hospital in consortium.hospitals.items():
            command = [sys.executable, "-m", "benchmarks._rounds_ours", str(hospital.folder)]
            consortium.spawn(name, command)
        federation = Federation(grid, agreement, nodes=grid.nodes)
        federation.call_roll()
        for _ in range(rounds):
            values = np.random.default_rng().random(weights, np.float32)
            started = time.perf_counter()
            total = federation.run("echo", ask(Echo(values=ArrayBundle({"x": values}))))["x"]
            seconds.append(time.perf_counter() - started)
            assert np.allclose(total, len(agreement.sites) * (values + 1))
    return seconds


def time_flare(
    folder: Path,
    python: str | None,
    intervals: Mapping[str, float | None],
    *,
    weights: int,
    rounds: int,
) -> dict[str, list[float]]:
    """`intervals` are the seconds between its requests for a task, and its checks of one."""
    folder.mkdir()
    python = flare_python(folder, python)
    plan = {
        name: {"interval": interval, "weights": weights, "rounds": rounds}
        for name, interval in intervals.items()
    }
    script = Path(__file__).with_name("_rounds_flare.py")
    command = [python, "-P", str(script), str(folder), str(free_port()), json.dumps(plan)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])
