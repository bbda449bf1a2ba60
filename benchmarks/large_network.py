"""The paper's copy-number network, 222 million weights, trained across simulated sites.

The calls are made up, for as many genes as the paper's table has: this measures memory and time.
There is no peer. `ratio` is the 12 GB allowed over the peak memory of coordinator and sites.
"""

import argparse
import resource
import tempfile
import time
from typing import Any

import numpy as np
import pandas as pd

from mmsub_simulation.simulation import simulate

_GENES = 25_042
_CLASSES = ["a", "b", "c", "d"]
_ALLOWED_GIGABYTES = 12


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--patients", type=int, default=450)
    options = parser.parse_args(arguments)

    generator = np.random.default_rng(0)
    ids = pd.Index([f"P{number}" for number in range(options.patients)], name="patient_id")
    sites = np.arange(len(ids)) % options.sites
    labels = pd.DataFrame({"label": generator.choice(_CLASSES, len(ids)), "site": sites}, ids)
    calls = pd.DataFrame(generator.integers(-2, 3, (len(ids), _GENES), np.int8), ids)
    model = {"kind": "snn", "rounds": options.rounds, "batch_size": 128}
    study = {"classes": _CLASSES, "modalities": {"calls": {"kind": "table", "model": model}}}
    data = {
        "labels": {"path": labels.reset_index(), "column": "label", "site_column": "site"},
        "modalities": {"calls": {"path": calls.add_prefix("gene").reset_index()}},
    }
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        record = simulate(study, data, folder).record
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {
        "weights": record["modalities"]["calls"]["weights"],
        "rounds": len(record["modalities"]["calls"]["curve"]),
        "round_trips": record["rounds"],
        "gigabytes_sent_by_a_site": round(max(record["bytes_sent"].values()) / 1e9, 2),
        "seconds": round(time.perf_counter() - started),
        "peak_gigabytes": round(gigabytes, 2),
        "ratio": round(_ALLOWED_GIGABYTES / gigabytes, 2),
    }
