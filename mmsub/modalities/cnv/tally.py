"""Counting each patient's calls along the genome, for the features and the plausibility checks."""

from typing import NamedTuple

import numpy as np

from mmsub._util.arrays import Integers
from mmsub.modalities.cnv.genes import UNMEASURED, gene_table

LEVELS = np.arange(-2, 3)
_PATIENTS_PER_BATCH = 32


class Tally(NamedTuple):
    """Unmeasured genes are passed over.

    Attributes:
        counts: Genes, by patient, by arm of the gene table, and by call from -2 to 2.
        changes: How often a patient's call differs from the previous gene's.
        breakpoints: Those changes that lie within an arm.
    """

    counts: Integers
    changes: Integers
    breakpoints: Integers


def tally(calls: Integers) -> Tally:
    """From patients by genes of int8 calls."""
    batches = np.array_split(calls, 1 + len(calls) // _PATIENTS_PER_BATCH)
    return Tally(*map(np.concatenate, zip(*map(_tally_runs, batches), strict=True)))


def _tally_runs(calls: Integers) -> Tally:
    """Neighbours mostly share a call, so it is quicker to count runs of genes than genes."""
    firsts = np.array([arm.start for arm in gene_table().arms.values()])
    begins = np.empty(calls.shape, dtype=bool)
    np.not_equal(calls[:, 1:], calls[:, :-1], out=begins[:, 1:])
    begins[:, firsts] = True
    starts = np.flatnonzero(begins)
    lengths, levels = np.diff(starts, append=calls.size), calls.take(starts)
    measured = levels != UNMEASURED
    patients, genes = np.divmod(starts[measured], calls.shape[1])
    levels, arms = levels[measured], np.searchsorted(firsts, genes, side="right") - 1
    counts = np.zeros((len(calls), len(firsts), len(LEVELS)), dtype=np.intp)
    np.add.at(counts, (patients, arms, levels - LEVELS[0]), lengths[measured])
    changed = (np.diff(levels) != 0) & (np.diff(patients) == 0)
    changes, breakpoints = (
        np.bincount(patients[1:][steps], minlength=len(calls))
        for steps in (changed, changed & (np.diff(arms) == 0))
    )
    return Tally(counts, changes, breakpoints)
