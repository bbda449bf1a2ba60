"""Choosing a slide's most tissue-rich patches, without reading them all."""

import itertools
from collections.abc import Iterator

import numpy as np

from mmsub.slides.reader import UnreadableRegion
from mmsub.slides.survey import Survey
from mmsub.slides.threads import ahead
from mmsub.slides.tissue import TEST_MICRONS_PER_PIXEL, pen_ink, saturation
from mmsub.types import Array, Floats, Integers

MAX_INK = 0.1
_WORTHWHILE_GAIN = 0.001


def tissue_share(rgb: Array, threshold: int) -> float:
    """The paper's test on a downsampled patch. A patch with pen ink on it scores nothing."""
    saturations = saturation(rgb)
    tissue = saturations > threshold
    if not tissue.any():
        return 0.0
    ink = pen_ink(rgb, saturations)
    inked = np.count_nonzero(ink) > MAX_INK * np.count_nonzero(tissue)
    return 0.0 if inked else np.count_nonzero(tissue & ~ink) / tissue.size


def choose_patches(survey: Survey, count: int, threads: int = 1) -> tuple[Integers, Floats]:
    """The row and column of the `count` richest patches, best first, and their tissue shares.

    The survey only ranks the candidates. They are then tested in rounds, until a round no longer
    improves the best.
    """
    settings, estimates = survey.settings, survey.shares()
    pixels = round(settings.patch_microns / TEST_MICRONS_PER_PIXEL)

    def score(cell: Integers) -> float:
        y, x = cell * survey.side
        try:
            rgb = survey.slide.read_scaled(x, y, (pixels, pixels), survey.side / pixels)
        except UnreadableRegion:
            survey.mark_damaged(survey.boxes(cell[None]))
            return 0.0
        return tissue_share(rgb, settings.saturation_threshold)

    possible = np.argwhere((estimates > settings.min_tissue / 4) & ~survey.damaged)
    candidates = richest_first(possible, estimates[tuple(possible.T)])
    tested, shares, best = possible[:0], np.empty(0), 0.0
    while rows := list(itertools.islice(candidates, max(2 * count, 64))):
        tested = np.vstack([tested, possible[rows]])
        shares = np.append(shares, list(ahead(score, possible[rows], threads)))
        top = np.sort(shares)[-count:]
        if len(top) == count and top[0] > settings.min_tissue:
            if min(top.mean() - best, 1 - top.mean()) < _WORTHWHILE_GAIN:
                break
            best = top.mean()
    passed = shares > settings.min_tissue
    tested, shares = tested[passed], shares[passed]
    chosen = list(itertools.islice(richest_first(tested, shares), count))
    return tested[chosen], shares[chosen]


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
