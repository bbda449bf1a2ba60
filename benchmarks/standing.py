"""The default private study on TCGA-BRCA, at five hospitals that are already connected.

The time runs from the last approval until every hospital has confirmed that it has the model. It
includes reading each hospital's files.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks._consortium import StandingConsortium, free_port, split_data
from benchmarks._relay import Relay
from benchmarks.deployment import FIVE_HOSPITALS


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks standing", description=__doc__)
    parser.add_argument("data", type=Path, help="TCGA-BRCA's data file, with a site_column")
    parser.add_argument("--latency", type=float, default=50, help="milliseconds in each direction")
    options, listen = parser.parse_args(arguments), f"127.0.0.1:{free_port()}"
    with (
        tempfile.TemporaryDirectory() as scratch,
        Relay(listen, delay=options.latency / 1000) as relay,
    ):
        sites, _ = split_data(options.data.absolute(), FIVE_HOSPITALS, Path(scratch))
        terms = {"overrides": None, "policy": {}, "address": relay.address, "listen": listen}
        with StandingConsortium(Path(scratch), "tcga_brca", sites, **terms) as consortium:
            consortium.start_all()
            agreement = consortium.coordinator.propose()
            consortium.approve(agreement)
            started, parties = time.perf_counter(), consortium.all_processes().values()
            before = sum(map(cpu_seconds, parties))
            out = consortium.ended(agreement)
            seconds, spent = time.perf_counter() - started, sum(map(cpu_seconds, parties)) - before
        rounds = json.loads((out / "run.json").read_text())["rounds"]
    return {
        "latency_ms_each_way": options.latency,
        "rounds": rounds,
        "seconds": seconds,
        "cpu_seconds_of_all_parties": spent,
    }


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])
