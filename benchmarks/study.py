"""The whole TCGA-BRCA study, as a process, against one epoch of the paper's CNV network."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks._cohort import cohort_parser
from benchmarks._processes import cost_of

_GENES, _PATIENTS, _CLASSES, _BATCH = 25_042, 980, 4, 128


def run(arguments: list[str]) -> dict[str, Any]:
    data = cohort_parser(__doc__).parse_args(arguments).cohort / "data.yaml"
    with tempfile.TemporaryDirectory() as out:
        ours = cost_of("simulate", "tcga_brca", "--data", data, "--out", out, "--overwrite")
        record = json.loads(Path(out, "run.json").read_text())
    epoch = _seconds_per_epoch()
    return {
        **ours._asdict(),
        "sites": len(record["bytes_sent"]),
        "rounds": record["rounds"],
        "most_bytes_from_a_site": max(record["bytes_sent"].values()),
        "epoch_seconds": round(epoch, 2),
    }


def _seconds_per_epoch() -> float:
    """In float32 with fused Adam, after a warm-up step. The values do not affect the time."""
    import torch
    from torch import nn

    network = nn.Sequential(
        *(nn.Linear(_GENES, 8192), nn.SELU(), nn.AlphaDropout(0.1)),
        *(nn.Linear(8192, 2048), nn.SELU(), nn.AlphaDropout(0.1)),
        nn.Linear(2048, _CLASSES),
    )
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    calls = torch.randint(-2, 3, (_PATIENTS, _GENES)).float()
    labels = torch.randint(_CLASSES, (_PATIENTS,))

    def step(batch: torch.Tensor) -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(calls[batch]), labels[batch]).backward()
        optimiser.step()

    batches = torch.randperm(_PATIENTS).split(_BATCH)
    step(batches[0])
    start = time.perf_counter()
    for batch in batches:
        step(batch)
    return time.perf_counter() - start
