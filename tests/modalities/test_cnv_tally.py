from itertools import pairwise

import numpy as np
import pytest

from mmsub.modalities.cnv.genes import UNMEASURED, gene_table
from mmsub.modalities.cnv.tally import tally


def changes_in(calls):
    return sum(a != b for a, b in pairwise(calls[calls != UNMEASURED].tolist()))


@pytest.mark.parametrize("patients", [0, 3, 40])
def test_counting_runs_equals_counting_genes(patients):
    genes, arms = len(gene_table()), gene_table().arms.values()
    random = np.random.default_rng(0)
    calls = random.integers(-2, 3, (patients, genes), np.int8).repeat(7, axis=1)[:, :genes]
    calls[random.random(calls.shape) < 0.1] = UNMEASURED
    calls[1:2], calls[2:3] = UNMEASURED, 1
    for row, counts, changes, breakpoints in zip(calls, *tally(calls), strict=True):
        expected = [[(row[arm] == level).sum() for level in range(-2, 3)] for arm in arms]
        assert counts.tolist() == expected
        assert changes == changes_in(row)
        assert breakpoints == sum(changes_in(row[arm]) for arm in arms)
