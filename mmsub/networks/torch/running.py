"""Running a network on the study's device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from mmsub.networks.network import Batch
from mmsub.networks.task import Examples
from mmsub.networks.torch.weights import restore
from mmsub.slides.inference import pick_device
from mmsub.types import Floats, Integers

_PLAIN_ROWS_AT_ONCE = 256


def batch_on(device: torch.device, examples: Examples, rows: Integers) -> Batch:
    return tuple(
        (torch.from_numpy(part) if isinstance(part, np.ndarray) else part).to(device)
        for part in examples.batcher(rows)
    )


def run_network(examples: Examples, pieces: Sequence[Floats], method: str = "__call__") -> Floats:
    """What the module's `method` gives for all the examples, always in full precision."""
    return np.concatenate(list(_results(examples, pieces, method)))


def _results(examples: Examples, pieces: Sequence[Floats], method: str) -> Iterator[Floats]:
    network, device = examples.network, pick_device(examples.study.device)
    compute = getattr(restore(examples, pieces).to(device).eval(), method)
    rows = np.arange(len(examples.inputs))
    size = _PLAIN_ROWS_AT_ONCE if network.row_per_patient else network.batch_size
    for start in range(0, len(rows), size):
        with torch.no_grad():
            result = compute(*batch_on(device, examples, rows[start : start + size]))
        yield result.float().cpu().numpy()
