"""The compact features of copy number: arms, chosen genes, and the genome as a whole."""

from collections.abc import Mapping, Sequence

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.modalities.cnv.genes import UNMEASURED, find_genes, gene_table
from mmsub.modalities.cnv.tally import LEVELS, tally

# The short arms of the acrocentric chromosomes hold too few genes to have a mean.
_MIN_ARM_GENES = 20
_MAX_BREAKPOINTS = 2000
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
    chosen = calls[:, find_genes((*drivers, *markers))]
    gene_calls = np.where(chosen != UNMEASURED, chosen, np.nan)
    amplified = np.where(chosen != UNMEASURED, chosen == 2, np.nan)[:, : len(drivers)]
    counts, _, breakpoints = tally(calls)
    by_arm, overall = counts[:, [arm in arms for arm in gene_table().arms]], counts.sum(axis=1)
    states = np.column_stack([LEVELS > 0, LEVELS < 0, LEVELS == 2, LEVELS == -2])
    with np.errstate(invalid="ignore"):
        means, altered = (by_arm @ each / by_arm.sum(axis=2) for each in (LEVELS, LEVELS != 0))
        shares = overall @ states / overall.sum(axis=1, keepdims=True)
    logged = np.log1p(np.minimum(breakpoints, _MAX_BREAKPOINTS))
    return np.column_stack([means, altered, gene_calls, amplified, shares, logged])
