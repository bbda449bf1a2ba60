"""TCGA-BRCA across five deployed hospitals with unlike modalities, over a slow network.

The time runs from starting all six commands until the last has exited, so it includes their
imports and reading the data.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks._consortium import (
    EXACT,
    TRUSTING,
    Consortium,
    free_port,
    model_difference,
    split_data,
)
from benchmarks._relay import Relay
from mmsub_simulation.simulation import simulate

FIVE_HOSPITALS = {
    "North": ("cnv", "clinical", "image"),
    "South": ("cnv", "clinical"),
    "East": ("clinical", "image"),
    "West": ("cnv", "image"),
    "Central": ("cnv", "clinical", "image"),
}


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks deployment", description=__doc__)
    parser.add_argument("data", type=Path, help="TCGA-BRCA's data file, with a site_column")
    parser.add_argument("--latency", type=float, default=50, help="milliseconds in each direction")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder, delay = Path(scratch), options.latency / 1000
        sites, together = split_data(options.data.absolute(), FIVE_HOSPITALS, folder)
        exact, model = _timed(folder / "exact", sites, delay, overrides=EXACT, policy=TRUSTING)
        private, _ = _timed(folder / "private", sites, delay, overrides=None, policy={})
        simulate("tcga_brca", together, folder / "simulated")
        exact["difference_from_simulation"] = model_difference(model, folder / "simulated/model")
    return {
        "latency_ms_each_way": options.latency,
        "trusted_coordinator": exact,
        "default_privacy": private,
    }


def _timed(
    folder: Path, sites: dict[str, Path], delay: float, **terms: Any
) -> tuple[dict[str, float], Path]:
    listen = f"127.0.0.1:{free_port()}"
    with (
        Relay(listen, delay=delay) as relay,
        Consortium(
            folder, "tcga_brca", sites, address=relay.address, listen=listen, **terms
        ) as all_,
    ):
        started = time.perf_counter()
        all_.start_all()
        model = all_.finish(600)
        seconds = time.perf_counter() - started
    rounds = json.loads(model.with_name("run.json").read_text())["rounds"]
    return {"seconds": seconds, "rounds": rounds}, model
