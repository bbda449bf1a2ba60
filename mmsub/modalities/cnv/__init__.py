"""Copy number per gene."""

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.inputs import Inputs
from mmsub.modalities.cnv.features import compact_features, compact_ranges
from mmsub.modalities.cnv.genes import UNKNOWN_GENE, UNMEASURED, gene_table
from mmsub.modalities.cnv.scale import CnvSource
from mmsub.readers.reading import Reading
from mmsub.readers.spelling import some
from mmsub.settings import Texts
from mmsub.study.plugins import Modality

__all__ = ["PLUGIN", "UNMEASURED", "Cnv", "CnvSource"]


class Cnv(Modality):
    """Calls from -2 to 2. `details` holds each patient's int8 calls for `gene_symbols()`.

    Attributes:
        genes: Driver genes, which get their call and whether they are amplified as features.
        marker_genes: Genes that get their call alone.
        min_coverage: The share of the gene table that a patient's calls must cover.
    """

    source_type = CnvSource
    models = ("linear", "snn", "mlp")

    genes: Texts = Field(default=(), max_length=2000)
    marker_genes: Texts = Field(default=(), max_length=2000)
    min_coverage: float = Field(default=0.5, gt=0, le=1)

    @field_validator("genes", "marker_genes")
    @classmethod
    def _known_genes(cls, genes: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        found = [gene_table().find(gene) for gene in genes]
        if unknown := [gene for gene, at in zip(genes, found, strict=True) if at == UNKNOWN_GENE]:
            raise ValueError(
                f"Unknown genes: {', '.join(unknown)}. Use the symbols of protein-coding genes."
            )
        found += map(gene_table().find, info.data.get("genes", ()))
        if len(set(found)) < len(found):
            raise ValueError("A gene is named twice. Remove one.")
        return genes

    @staticmethod
    def gene_symbols() -> list[str]:
        """The gene of each call in `details`. A call that was not measured is `UNMEASURED`."""
        return list(gene_table().symbols)

    def columns_read(self) -> list[str]:
        return []

    def feature_names(self) -> list[str]:
        return list(compact_ranges(self.genes, self.marker_genes))

    def feature_ranges(self) -> Floats:
        return np.array(
            list(compact_ranges(self.genes, self.marker_genes).values()), dtype=np.float64
        )

    def read(self, source: CnvSource, reading: Reading) -> Inputs:
        from mmsub.modalities.cnv.calls import patient_calls
        from mmsub.modalities.cnv.layouts import read_calls

        found = read_calls(source, reading)
        patients, calls = patient_calls(found, reading)
        coverage = np.array([np.count_nonzero(row != UNMEASURED) / len(row) for row in calls])
        covered = coverage >= self.min_coverage
        if patients and not covered.any():
            raise MmsubError(
                f"{found.origin} covers at most {coverage.max():.1%} of the protein-coding genes "
                f"for any patient, and the study needs {self.min_coverage:.0%}. Give calls for the "
                "whole genome, 0s included, with genes named by symbol, Entrez ID or Ensembl ID."
            )
        for row in np.flatnonzero(~covered):
            reading.unusable(patients[row], f"under {self.min_coverage:.0%} of genes measured")
        features = compact_features(calls, self.genes, self.marker_genes)
        if patients and (absent := np.flatnonzero(np.isnan(features).all(axis=0))).size:
            names = self.feature_names()
            log.warning(
                "%s has no calls for %s. Check that it is not cut off.",
                found.origin,
                some(names[feature] for feature in absent),
            )
        inputs = Inputs(patients, features, self.feature_names(), details=list(calls))
        return inputs.take(np.flatnonzero(covered))


PLUGIN = Cnv
