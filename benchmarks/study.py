"""The default study at TCGA-BRCA's hospitals, against Flower's and FLARE's FedAvg recipes.

All train the same three multinomial models on four fifths of the patients, each in its own
simulator, as a new process. All are handed the same features and penalties, mask nothing and fit no
fusion. A clock stops when the server has its last weights. These are scored on the other fifth,
through the fusion of the default study. A peer's settings are those that reach mmsub's macro-AUC in
the fewest rounds, and are found beforehand on that same fifth.

Two more times are no part of `ratio`: the whole of `mmsub simulate`, from the files to the reports,
and Flower's strategy on mmsub's in-process grid. This needs the `ray` extra and `unshare`.
"""

import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._cohort import cohort_parser
from benchmarks._flare import add_flare_option, flare_python
from benchmarks._processes import cost_of
from benchmarks._stock import environment
from benchmarks._study_problem import auc_with, first_weights, site_problems, tune
from benchmarks._timing import against_the_quickest
from mmsub._util.arrays import Floats
from mmsub.data.cohort import Cohort
from mmsub.data.loading import read_cohort
from mmsub.settings import read_yaml
from mmsub.study import load_study
from mmsub.trained.model_folder import FusedModel, load_model
from mmsub_simulation.outer_folds import outer_folds

_AUC_ALLOWANCE = 0.001
# FLARE's recipe for NumPy has no optimiser at the server.
_MOMENTA = {"flower": (0, 0.5, 0.7, 0.9), "flare": (0,)}
_LIKE_THE_PEERS = {"privacy.masks": False, "inner_folds": 2, "fusion": {"kind": "simple_ensemble"}}
_WHOLE, _CONTROL = "mmsub_whole_command", "flower_on_mmsubs_grid"
# Ray calls out when it starts, so it gets a network with nothing but loopback.
_ONLY_LOOPBACK = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


def run(arguments: list[str]) -> dict[str, Any]:
    parser = cohort_parser(__doc__)
    add_flare_option(parser)
    parser.add_argument("--fold", type=int, choices=range(5), default=0, help="the one held out")
    parser.add_argument("--turns", type=int, default=3, help="FLARE, being slow, gets only one")
    options = parser.parse_args(arguments)
    cohort = read_cohort(load_study("tcga_brca"), options.cohort / "data.yaml", for_training=True)
    tested = outer_folds(cohort, folds=5, by="patient", seed=0) == options.fold
    training, test = cohort.select(~tested), cohort.select(tested)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = _data_file(options.cohort.absolute(), training.patients, folder)
        whole = ("simulate", "tcga_brca", "--data", data, "--out", folder / "run", "--overwrite")
        cost_of(*whole, repeats=1)
        model = load_model(folder / "run" / "model")
        auc = partial(auc_with, model, test)
        aucs = {_WHOLE: auc(np.vstack([fitted["weights"] for fitted in model.modalities.values()]))}
        enough = aucs[_WHOLE] - _AUC_ALLOWANCE
        plans = _write_problem(folder, model, training, lambda weights: auc(weights) >= enough)
        print(plans, flush=True)
        commands = _commands(folder, flare_python(folder, options.flare_python))
        times: dict[str, list[float]] = {name: [] for name in (_WHOLE, *commands)}
        for _ in range(options.turns):
            times[_WHOLE].append(cost_of(*whole, repeats=1).seconds)
            for name, command in commands.items():
                seconds, weights = _time(command, folder)
                times[name].append(seconds)
                aucs[name] = auc(weights)
                print(f"{name}: {seconds:.2f} s, macro-AUC {aucs[name]:.4f}", flush=True)
                if aucs[name] < enough:
                    raise RuntimeError(f"{name} fell short of a macro-AUC of {enough:.4f}")
            commands.pop("flare", None)
    medians = {name: round(statistics.median(own), 2) for name, own in times.items()}
    return {
        "settings": plans,
        "macro_auc": {name: round(own, 4) for name, own in aucs.items()},
        f"{_CONTROL}_seconds": medians.pop(_CONTROL),
        **against_the_quickest(medians),
    }


def _data_file(cohort: Path, patients: Sequence[str], folder: Path) -> Path:
    """The cohort's data file, with only these patients' labels."""
    data = read_yaml(cohort / "data.yaml")
    labels = pd.read_csv(cohort / data["labels"]["path"], sep="\t", index_col=0)
    labels.loc[list(patients)].to_csv(folder / "labels.csv")
    data["labels"]["path"] = "labels.csv"
    for source in data["modalities"].values():
        source |= {key: str(cohort / path) for key, path in source.items()}
    (folder / "data.yaml").write_text(json.dumps(data))
    return folder / "data.yaml"


def _write_problem(
    folder: Path, model: FusedModel, training: Cohort, is_enough: Callable[[Floats], bool]
) -> dict[str, Any]:
    """Write what each simulator starts from, and return the peers' tuned settings."""
    penalties = {
        f"modalities.{name}.model.penalties": [own.meta["penalty"] / (len(own["weights"]) - 1)]
        for name, own in model.modalities.items()
    }
    study = load_study("tcga_brca", _LIKE_THE_PEERS | penalties)
    (folder / "mmsub.pickle").write_bytes(pickle.dumps((study, training)))
    start, sites = first_weights(model), site_problems(model, training)
    np.save(folder / "start.npy", start)
    for number, site in enumerate(sites, start=1):
        np.savez(folder / f"site-{number}.npz", **site)
    plans = {peer: tune(start, sites, is_enough, momenta=own) for peer, own in _MOMENTA.items()}
    for peer, plan in plans.items():
        (folder / f"{peer}.json").write_text(json.dumps(plan))
    return plans


def _commands(folder: Path, flare: str) -> dict[str, Sequence[object]]:
    flower = (sys.executable, "-m", "benchmarks._study_flower", folder)
    return {
        "mmsub": (sys.executable, "-m", "benchmarks._study_ours", folder),
        _CONTROL: (*flower, 0),
        **{f"flower_{n}_workers": (*flower, n) for n in sorted({1, os.process_cpu_count()})},
        "flare": (flare, "-m", "benchmarks._study_flare", folder),
    }


def _time(command: Sequence[object], folder: Path) -> tuple[float, Floats]:
    """The seconds until it wrote its last weights, and those weights."""
    out = folder / "out"
    out.mkdir()
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": os.pathsep.join(paths)}
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    started = time.time()
    done = subprocess.run(
        [*_ONLY_LOOPBACK, *map(str, command)],
        env=inherited | environment(out) | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode or not (file := next(out.rglob("server.npy"), None)):
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    seconds, weights = file.stat().st_mtime - started, np.load(file)
    shutil.rmtree(out)
    return seconds, weights
