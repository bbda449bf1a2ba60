"""A round of the CNV network of `configs/paper.yaml`, simulated at three sites with masks.

The calls are made up, for TCGA-BRCA's numbers of patients and genes. A round has two local epochs,
and is timed from the end of the first round's training to the end of the second's. Its time
outside training goes to building modules, the held-out loss, fixed point, masks, digests and
averaging. The peer is a plain PyTorch loop of the same steps and the same average, whose weights
never leave the device. It has no held-out loss, masks or checks.
"""

import resource
import tempfile
import time
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from benchmarks._timing import device_parser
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
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with keeping_all_freed_memory():
        plain = _plain(model, options.genes, sizes[second], pick_device(options.device))
    seconds = {"training": training, "outside_training": outside, "plain_pytorch": plain}
    return {
        "weights": weights,
        "round_trips_in_all": record["rounds"],
        "bytes_a_weight": round(max(record["bytes_sent"].values()) / weights / _ROUNDS, 2),
        "peak_gigabytes": round(peak / 1e9, 1),
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
        "training_over_outside": round(training / outside, 2),
        "peer": "plain_pytorch",
        "ratio": round(plain / (training + outside), 2),
    }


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


def _plain(model: Any, genes: int, sites: list[list[int]], device: torch.device) -> float:
    """The seconds for a round, given the size of each step of each site."""
    with device:
        module = Classifier(
            genes, model["hidden"], len(_CLASSES), dropout=model["dropout"], self_normalising=True
        )
        most = max(map(max, sites))
        scores, labels = torch.randn(most, genes), torch.randint(len(_CLASSES), (most,))
    own = [parameter.detach() for parameter in module.parameters()]
    shared, total = ([tensor.clone() for tensor in own] for _ in range(2))
    mixed = quickest_type(device) != torch.float32

    def federated_average(sites: list[list[int]]) -> float:
        started = time.perf_counter()
        torch._foreach_zero_(total)
        for steps in sites:
            torch._foreach_copy_(own, shared)
            optimiser = torch.optim.Adam(module.parameters(), model["learning_rate"], fused=True)
            for size in steps:
                with torch.autocast(device.type, torch.bfloat16, mixed):
                    loss = torch.nn.functional.cross_entropy(module(scores[:size]), labels[:size])
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
            torch._foreach_add_(total, own, alpha=1 / len(sites))
        torch._foreach_copy_(shared, total)
        # Reading a weight waits for the GPU.
        assert shared[-1].isfinite().all()
        return time.perf_counter() - started

    federated_average([sites[0][:2]])
    return federated_average(sites)
