"""Where genes and chromosome arms lie in each build. `scripts/make_build_tables.py` makes these."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from mmsub._util.arrays import Integers
from mmsub.modalities.cnv.genes import gene_table

type BuildName = Literal["hg19", "hg38"]

BUILDS: tuple[BuildName, ...] = ("hg19", "hg38")
CHROMOSOMES = (*map(str, range(1, 23)), "X")
# A *place* is a chromosome's position in `CHROMOSOMES` times this, plus a base on it.
STRIDE = 1 << 30


@dataclass(frozen=True)
class Build:
    """One build of the human genome.

    Attributes:
        lengths: Of each chromosome.
        centromeres: Where each chromosome's short arm ends.
        placed: The genes of the gene table that the build has.
        places: The middle of each of those.
    """

    lengths: Integers
    centromeres: Integers
    placed: Integers
    places: Integers

    def arm(self, name: str) -> tuple[int, int]:
        """The first and last place of an arm such as `17q`."""
        chromosome = CHROMOSOMES.index(name[:-1])
        edges = chromosome * STRIDE + np.array(
            [0, self.centromeres[chromosome], self.lengths[chromosome]]
        )
        return tuple(edges[:2] if name.endswith("p") else edges[1:])


@cache
def load_build(name: BuildName) -> Build:
    folder, column = Path(__file__).parent, BUILDS.index(name)
    lengths, centromeres = np.loadtxt(
        folder / "chromosomes.tsv", np.int64, skiprows=1, usecols=(1 + 2 * column, 2 + 2 * column)
    ).T
    middles = np.loadtxt(folder / "gene_middles.tsv.gz", np.int64, skiprows=1, usecols=column)
    placed = np.flatnonzero(middles)
    for arm, genes in gene_table().arms.items():
        middles[genes] += CHROMOSOMES.index(arm[:-1]) * STRIDE
    return Build(lengths, centromeres, placed, middles[placed])
