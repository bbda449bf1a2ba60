"""Working through a long array in blocks, which stay in a processor's cache, on all cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mmsub._util.arrays import Array

# The digests of array bundles depend on it, and agreements store those.
BLOCK_BYTES = 1 << 20
_FEWEST_BLOCKS_A_THREAD = 4
# More would only wait for the memory, and for Python's lock.
_MOST_THREADS = 16


def in_blocks[Result](work: Callable[[slice], Result], array: Array) -> list[Result]:
    """What `work` gives for each block of a flat array. No block depends on the number of cores."""
    step = BLOCK_BYTES // array.itemsize
    blocks = [slice(at, min(at + step, len(array))) for at in range(0, len(array), step)]
    threads = len(blocks) // _FEWEST_BLOCKS_A_THREAD
    if threads < 2 or (threads := min(threads, _cores(), _MOST_THREADS)) < 2:
        return list(map(work, blocks))
    results: list[Any] = [None] * len(blocks)

    def work_through(share: Array) -> None:
        for index in share:
            results[index] = work(blocks[index])

    # Threads that outlived the call would be missing after a fork.
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work_through, np.array_split(np.arange(len(blocks)), threads)))
    return results


def extremes(array: Array) -> Array:
    """The least and the greatest value of an array that is not empty. A NaN makes both NaN."""
    flat = array.reshape(-1)
    found = np.array(in_blocks(lambda block: (flat[block].min(), flat[block].max()), flat))
    return np.array([found.min(), found.max()])


def _cores() -> int:
    """joblib's workers, and users who share a machine, limit threads with this variable."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() else os.process_cpu_count() or 1
