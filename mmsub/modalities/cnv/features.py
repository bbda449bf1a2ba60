"""The compact features of copy number: arms, chosen genes, and the genome as a whole."""

from collections.abc import Mapping, Sequence

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.modalities.cnv.genes import UNMEASURED, find_genes, gene_table

# The short arms of the acrocentric chromosomes hold too few genes to have a mean.
_MIN_ARM_GENES = 20
_MAX_BREAKPOINTS = 2000
_PATIENTS_PER_BATCH = 64
_SHARES = ("gained", "lost", "amplified", "deeply deleted")


def measurable_arms(panel: Mask | None = None) -> dict[str, slice]:
    """The arms that have features, with their genes. `panel` marks the genes that are used."""
    return {
        arm: genes
        for arm, genes in gene_table().arms.items()
        if genes.stop - genes.start >= _MIN_ARM_GENES and (panel is None or panel[genes].any())
    }


def compact_ranges(
    arms: Mapping[str, slice], drivers: Sequence[str], markers: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """Each feature's name, in order, with its lowest and highest value."""
    return {
        **{f"{arm} mean call": (-2, 2) for arm in arms},
        **{f"{arm} share altered": (0, 1) for arm in arms},
        **{f"{gene} call": (-2, 2) for gene in (*drivers, *markers)},
        **{f"{gene} amplified": (0, 1) for gene in drivers},
        **{f"share of genes {state}": (0, 1) for state in _SHARES},
        "breakpoints (log)": (0, float(np.log1p(_MAX_BREAKPOINTS))),
    }


def compact_features(
    calls: Integers, arms: Mapping[str, slice], drivers: Sequence[str], markers: Sequence[str]
) -> Floats:
    """From patients by genes of int8 calls. A feature with no measured gene is NaN."""
    genes = find_genes((*drivers, *markers))
    starts = range(0, max(1, len(calls)), _PATIENTS_PER_BATCH)
    with np.errstate(invalid="ignore"):
        return np.vstack(
            [
                _batch(calls[at : at + _PATIENTS_PER_BATCH], arms, genes, len(drivers))
                for at in starts
            ]
        )


def _batch(calls: Integers, arms: Mapping[str, slice], genes: Integers, drivers: int) -> Floats:
    measured = calls != UNMEASURED
    known = calls * measured
    call_sums, altered, counted = (
        np.column_stack([values[:, arm].sum(axis=1, dtype=np.int16) for arm in arms.values()])
        for values in (known, known != 0, measured)
    )
    gene_calls = np.where(measured[:, genes], calls[:, genes], np.nan)
    amplified = np.where(measured[:, genes], calls[:, genes] == 2, np.nan)[:, :drivers]
    total = measured.sum(axis=1, dtype=np.int16)
    states = (known > 0, known < 0, known == 2, known == -2)
    shares = [state.sum(axis=1, dtype=np.int16) / total for state in states]
    breakpoints = np.log1p(np.minimum(_breakpoints(calls), _MAX_BREAKPOINTS))
    return np.column_stack(
        [call_sums / counted, altered / counted, gene_calls, amplified, *shares, breakpoints]
    )


def _breakpoints(calls: Integers) -> Integers:
    """How often the call changes from one measured gene to the next on the same arm."""
    # Each arm's calls get a range of their own, so a step between arms is larger than any within.
    offsets = np.zeros(calls.shape[1], dtype=np.int16)
    for number, arm in enumerate(gene_table().arms.values()):
        offsets[arm] = 10 * number
    counts = np.zeros(len(calls), dtype=np.intp)
    for patient, row in enumerate(calls):
        steps = np.diff((row + offsets)[row != UNMEASURED])
        counts[patient] = np.count_nonzero((steps != 0) & (steps <= 4))
    return counts
