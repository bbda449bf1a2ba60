"""Choosing a slide's most tissue-rich patches."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from mmsub._util.arrays import Array, Floats, Integers, Mask
from mmsub.slides.overview import Overview
from mmsub.slides.reader import UnreadableRegion
from mmsub.slides.threads import ahead
from mmsub.slides.tissue import TEST_MICRONS_PER_PIXEL, pen_ink, saturation

type Cell = tuple[int, int]

MAX_INK = 0.1
_WORTHWHILE_GAIN = 0.001
# Spreading takes time in the square of the patches. So many cover the tissue in any order.
_MOST_PATCHES_SPREAD = 10_000
_BLOCK = 4


def tissue_share(
    rgb: Array, threshold: int, find_ink: Callable[[Array, Array], Mask] = pen_ink
) -> float:
    """The paper's test on a downsampled patch. A patch with pen ink on it scores nothing."""
    saturations = saturation(rgb)
    tissue = saturations > threshold
    if not tissue.any():
        return 0.0
    ink = find_ink(rgb, saturations)
    inked = np.count_nonzero(ink) > MAX_INK * np.count_nonzero(tissue)
    return 0.0 if inked else np.count_nonzero(tissue & ~ink) / tissue.size


def by_place[Result](
    work: Callable[[Cell], Result], cells: Integers, threads: int
) -> Iterator[tuple[Cell, Result]]:
    """Each patch with its result. A thread takes a block of neighbours, which share their tiles."""
    rows, columns = cells.T // _BLOCK
    ordered = [(row, column) for row, column in cells[np.lexsort((columns, rows))].tolist()]
    size = min(_BLOCK**2, len(cells) // (4 * threads) + 1)
    blocks = itertools.batched(ordered, size, strict=False)
    for results in ahead(lambda block: [(cell, work(cell)) for cell in block], blocks, threads):
        yield from results


class PatchChoice:
    """Tests a slide's patches for tissue, each at most once. A patch is its row and column."""

    def __init__(self, overview: Overview, threads: int = 1) -> None:
        self.overview, self.threads = overview, threads
        self._estimates = overview.shares()
        self._shares = np.full(self._estimates.shape, np.nan)

    def candidates(self) -> Integers:
        is_possible = self._estimates > self.overview.settings.min_tissue / 4
        return np.argwhere(is_possible & ~self.overview.damaged)

    def passes(self, cell: Cell) -> bool:
        if np.isnan(self._shares[cell]):
            self._shares[cell] = self._test(np.array(cell))
        return bool(self._shares[cell] > self.overview.settings.min_tissue)

    def richest(self, count: int) -> tuple[Integers, Floats]:
        """The `count` richest patches, best first, and their tissue shares.

        The overview only ranks the candidates. They are then tested in rounds, until a round no
        longer improves the best.
        """
        possible, least = self.candidates(), self.overview.settings.min_tissue
        order = richest_first if count <= _MOST_PATCHES_SPREAD else _richest_first_shuffled
        candidates = order(possible, self._estimates[tuple(possible.T)])
        tested, shares, best = possible[:0], np.empty(0), 0.0
        while rows := list(itertools.islice(candidates, max(2 * count, 64))):
            tested = np.vstack([tested, possible[rows]])
            untested = tested[np.isnan(self._shares[tuple(tested.T)])]
            list(by_place(self.passes, untested, self.threads))
            shares = self._shares[tuple(tested.T)]
            top = np.sort(shares)[-count:]
            if len(top) == count and top[0] > least:
                if min(top.mean() - best, 1 - top.mean()) < _WORTHWHILE_GAIN:
                    break
                best = top.mean()
        tested, shares = tested[shares > least], shares[shares > least]
        chosen = list(itertools.islice(order(tested, shares), count))
        return tested[chosen], shares[chosen]

    def _test(self, cell: Integers) -> float:
        overview, settings = self.overview, self.overview.settings
        pixels = round(settings.patch_microns / TEST_MICRONS_PER_PIXEL)
        y, x = cell * overview.side
        try:
            rgb = overview.slide.read_scaled(x, y, (pixels, pixels), overview.side / pixels)
        except UnreadableRegion:
            overview.mark_damaged(overview.boxes(cell[None]))
            return 0.0
        return tissue_share(overview.balanced(rgb), settings.saturation_threshold, overview.ink)


def richest_first(cells: Integers, shares: Floats) -> Iterator[int]:
    """Order by whole percent of tissue. In a tie, take the patch farthest from those taken."""
    percents = np.round(shares, 2)
    taken: list[int] = []
    for percent in np.unique(percents)[::-1]:
        tied = np.flatnonzero(percents == percent)
        rows, columns = cells[tied].T
        gaps = np.full(len(tied), np.inf)
        for row, column in cells[taken[-1000:]]:
            np.minimum(gaps, (rows - row) ** 2 + (columns - column) ** 2, out=gaps)
        for _ in tied:
            farthest = gaps.argmax()
            taken.append(int(tied[farthest]))
            yield taken[-1]
            apart = (rows - rows[farthest]) ** 2 + (columns - columns[farthest]) ** 2
            np.minimum(gaps, apart, out=gaps)


def _richest_first_shuffled(cells: Integers, shares: Floats) -> Iterator[int]:
    ties = np.random.default_rng(0).permutation(len(cells))
    return iter(np.lexsort((ties, -np.round(shares, 2))).tolist())
