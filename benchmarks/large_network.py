"""A round of the CNV network of `configs/paper.yaml`, simulated at three sites with masks.

The calls are made up, for TCGA-BRCA's numbers of patients and genes. A round has two local epochs,
and is timed from the end of the first round's training to the end of the second's. Its time
outside training goes to building modules, the held-out loss, fixed point, masks, digests and
averaging. `--plain` adds the peer: a PyTorch loop of the same steps that federates nothing.
"""

import itertools
import resource
import tempfile
import time
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from benchmarks._timing import device_parser, median_seconds
from mmsub._util.devices import pick_device, quickest_type
from mmsub._util.memory import keeping_all_freed_memory
from mmsub.networks.torch import local
from mmsub.networks.torch.layers import Classifier
from mmsub.study import load_study
from mmsub_simulation.simulation import simulate

_CLASSES = {"a": 524, "b": 202, "c": 177, "d": 77}
_SITES, _ROUNDS = 3, 2


def run(arguments: list[str]) -> dict[str, Any]:
    parser = device_parser(__doc__)
    parser.add_argument("--genes", type=int, default=19_216)
    parser.add_argument("--plain", action="store_true")
    options = parser.parse_args(arguments)
    model = load_study("paper").modalities["cnv"].model.model_dump(mode="json")
    section = {"kind": "table", "model": model | {"rounds": _ROUNDS, "local_epochs": 2}}
    study = {"classes": list(_CLASSES), "modalities": {"calls": section}}

    starts, ends, sizes, run_epochs = [], [], [], local._run_epochs

    def timed(module: Any, examples: Any, device: Any, batches: Any, at_once: int) -> float:
        starts.append(time.perf_counter())
        loss = run_epochs(module, examples, device, batches, at_once)
        ends.append(time.perf_counter())
        sizes.append(list(map(len, batches)))
        return loss

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(local, "_run_epochs", timed):
        record = simulate(study, _data(options.genes, options.device), folder).record
    second, weights = slice(_SITES, 2 * _SITES), record["modalities"]["calls"]["weights"]
    training = sum(ends[second]) - sum(starts[second])
    outside = ends[-1] - ends[_SITES - 1] - training
    result = {
        "weights": weights,
        "round_trips_in_all": record["rounds"],
        "bytes_a_weight": round(max(record["bytes_sent"].values()) / weights / _ROUNDS, 2),
        "peak_gigabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 1),
        "seconds": {"training": round(training, 2), "outside_training": round(outside, 2)},
        "training_over_outside": round(training / outside, 2),
    }
    if not options.plain:
        return result
    steps = list(itertools.chain.from_iterable(sizes[second]))
    with keeping_all_freed_memory():
        plain = _plain(model, options.genes, steps, pick_device(options.device))
    result["seconds"] |= plain
    ratio = round(plain["plain_pytorch"] / (training + outside), 2)
    return {**result, "peer": "plain_pytorch", "ratio": ratio}


def _data(genes: int, device: str) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    classes = generator.permutation(np.repeat(list(_CLASSES), list(_CLASSES.values())))
    ids = pd.Index([f"P{number}" for number in range(len(classes))], name="patient_id")
    labels = pd.DataFrame({"label": classes, "site": np.arange(len(ids)) % _SITES}, ids)
    calls = pd.DataFrame(generator.integers(-2, 3, (len(ids), genes), np.int8), ids)
    return {
        "labels": {"path": labels.reset_index(), "column": "label", "site_column": "site"},
        "modalities": {"calls": {"path": calls.add_prefix("gene").reset_index()}},
        "device": device,
    }


def _plain(model: Any, genes: int, steps: list[int], device: torch.device) -> dict[str, float]:
    with device:
        module = Classifier(
            genes, model["hidden"], len(_CLASSES), dropout=model["dropout"], self_normalising=True
        )
        scores, labels = torch.randn(max(steps), genes), torch.randint(4, (max(steps),))
    optimiser = torch.optim.Adam(module.parameters(), model["learning_rate"], fused=True)

    def loop() -> None:
        for size in steps:
            with torch.autocast(
                device.type, torch.bfloat16, quickest_type(device) != torch.float32
            ):
                loss = torch.nn.functional.cross_entropy(module(scores[:size]), labels[:size])
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()

    return median_seconds({"plain_pytorch": loop}, turns=1)
