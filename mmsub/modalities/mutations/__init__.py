"""Somatic mutations, from MAF files."""

import numpy as np
from pydantic import Field

from mmsub._util.arrays import Floats
from mmsub.inputs import Inputs
from mmsub.modalities.cnv.genes import Genes, find_genes
from mmsub.modalities.mutations.source import MafSource
from mmsub.readers.reading import Reading
from mmsub.study.plugins import Modality

_MOST_MUTATIONS = 3000


class Mutations(Modality):
    """A patient who was not sequenced lacks the modality, and an untested gene is missing.

    Attributes:
        genes: Each gets two features: whether a mutation changes its protein, and cuts it short.
    """

    source_type = MafSource
    may_be_flat = True
    misfit_cause = "The likely cause is another assay, or a list that was filtered."

    genes: Genes = Field(min_length=1)

    def columns_read(self) -> list[str]:
        return []

    def feature_names(self) -> list[str]:
        names = [f"{gene} {state}" for state in ("mutated", "truncated") for gene in self.genes]
        return [*names, "mutations in the exome (log)"]

    def feature_ranges(self) -> Floats:
        return np.array([(0, 1)] * 2 * len(self.genes) + [(0, np.log1p(_MOST_MUTATIONS))])

    def read(self, source: MafSource, reading: Reading) -> Inputs:
        from mmsub.modalities.mutations.maf import read_mutations

        found, genes = read_mutations(source, reading), find_genes(self.genes)
        features = np.empty((len(found), 2 * len(genes) + 1))
        for row, mutations in zip(features, found.values(), strict=True):
            mutated, _, truncates = mutations.T
            row[:-1] = np.append(np.isin(genes, mutated), np.isin(genes, mutated[truncates > 0]))
            row[-1] = np.log1p(min(len(mutations), _MOST_MUTATIONS))
        if source.panel:
            untested = ~np.isin(genes, find_genes(source.panel))
            features[:, np.append(np.tile(untested, 2), True)] = np.nan
        return Inputs(list(found), features, self.feature_names())


PLUGIN = Mutations
