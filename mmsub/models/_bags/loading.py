"""Batches of scaled patch features. Of a large bag, only the patches that are drawn are read."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from mmsub._util.arrays import Floats, Integers
from mmsub.federation.bundle import ArrayBundle
from mmsub.learning.scaling import scaled
from mmsub.networks.network import Batch, Deferred
from mmsub.slides.bags import Bag

# Past this, a site reads a whole bag from its disk each time too.
_BYTES_KEPT = 1 << 30
_MOST_THREADS = 8


class BagLoader:
    """With `max_patches`, a larger bag gives so many of its patches, at random."""

    def __init__(self, setup: ArrayBundle, bags: Sequence[Bag], max_patches: int | None) -> None:
        self._setup, self._bags, self._max_patches = setup, bags, max_patches
        self._kept: dict[int, Floats] = {}
        self._room = _BYTES_KEPT

    def __call__(self, rows: Integers) -> Batch:
        wanted = [(row, self._draw(len(self._bags[row]))) for row in rows.tolist()]
        sizes = [len(self._bags[row] if drawn is None else drawn) for row, drawn in wanted]
        if all(row in self._kept for row, _ in wanted):
            return np.concatenate([self._kept[row] for row, _ in wanted]), np.array(sizes)
        return Deferred(partial(self._read, wanted, sizes)), np.array(sizes)

    def _draw(self, patches: int) -> Integers | None:
        if self._max_patches is None or patches <= self._max_patches:
            return None
        return np.sort(torch.randperm(patches)[: self._max_patches].numpy())

    def _read(self, wanted: Sequence[tuple[int, Integers | None]], sizes: list[int]) -> Floats:
        batch = np.empty((sum(sizes), len(self._setup["kept"])), np.float32)
        places = np.split(batch, np.cumsum(sizes)[:-1])
        with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MOST_THREADS)) as pool:
            list(pool.map(self._fill, places, *zip(*wanted, strict=True)))
        for (row, drawn), place in zip(wanted, places, strict=True):
            if drawn is None and row not in self._kept and place.nbytes <= self._room:
                self._kept[row] = place.copy()
                self._room -= place.nbytes
        return batch

    def _fill(self, place: Floats, row: int, drawn: Integers | None) -> None:
        setup = self._setup
        if row in self._kept:
            place[:] = self._kept[row]
            return
        patches = self._bags[row].features(drawn)
        if "mean" not in setup:
            place[:] = scaled(setup, patches)
            return
        # As `scaled`, but in float32 and with no copy, which takes a tenth of the time.
        if not np.array_equal(setup["kept"], np.arange(patches.shape[1])):
            patches = patches[:, setup["kept"]]
        np.subtract(patches, setup["mean"].astype(np.float32), out=place)
        place /= setup["scale"].astype(np.float32)
