"""Getting batches onto the site's device, and doing the work within its memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from mmsub._util.arrays import Integers
from mmsub._util.devices import pick_device, repeatably
from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.networks.network import Batch, Deferred, Examples


def device_of(examples: Examples) -> torch.device:
    return pick_device(examples.inputs.device or examples.study.device)


def batches_on(
    device: torch.device, examples: Examples, row_sets: Iterable[Integers]
) -> Iterator[Batch]:
    """One batch for each set of rows. What the next must read is read while this one is used."""

    def moved(part: Any) -> Any:
        if isinstance(part, Deferred):
            part = part.read()
        return (torch.from_numpy(part) if isinstance(part, np.ndarray) else part).to(device)

    with ThreadPoolExecutor(1) as reader:
        # Drawn on this thread, so that they take torch's random numbers in a fixed order.
        begun = (
            [reader.submit(moved, p) if isinstance(p, Deferred) else p for p in batch]
            for batch in map(examples.batcher, row_sets)
        )
        for batch, _ in itertools.pairwise(itertools.chain(begun, [[]])):
            yield tuple(p.result() if isinstance(p, Future) else moved(p) for p in batch)


def within_memory[Result](work: Callable[[int], Result], patients: int) -> Result:
    """Run `work` repeatably on so many patients at once, or begin it again on half as many."""
    strict = True
    while True:
        try:
            with repeatably(strict=strict):
                return work(patients)
        except torch.OutOfMemoryError:
            if patients <= 1:
                raise MmsubError(
                    "The GPU's memory cannot hold this network with one patient. Free the GPU, or "
                    "choose another with --device cuda:1 or --device cpu. Or ask for a study with "
                    "a narrower network, a lower max_patches, or mixed_precision: true."
                ) from None
            patients = -(-patients // 2)
            log.warning("The GPU's memory ran out. Taking %d patients at a time.", patients)
        except RuntimeError as error:
            if not strict or "does not have a deterministic implementation" not in str(error):
                raise
            strict = False
            log.warning("This network may not give the same result twice on this device. %s", error)
