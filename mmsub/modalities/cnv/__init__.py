"""Copy number per gene."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from mmsub._util.arrays import Integers, Mask
from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.inputs import Inputs
from mmsub.modalities._copy_number import CopyNumber
from mmsub.modalities.cnv.features import compact_features, compact_ranges, measurable_arms
from mmsub.modalities.cnv.genes import UNMEASURED, Genes, find_genes, gene_table
from mmsub.modalities.cnv.plausibility import Levels, PatientCalls, plausible
from mmsub.modalities.cnv.scale import CnvSource
from mmsub.readers.reading import Reading
from mmsub.readers.spelling import some, value_key
from mmsub.settings import Text

__all__ = ["PLUGIN", "UNMEASURED", "Cnv", "CnvSource"]

# These belong to cBioPortal's format. A study adds any others.
_FORMAT_WORDS = {"HOMDEL": -2, "HETLOSS": -1, "DIPLOID": 0, "GAIN": 1, "AMP": 2}
_MERGED: dict[Levels, dict[int, int]] = {"all": {}, "deep": {-1: 0, 1: 0}, "signs": {-2: -1, 2: 1}}


class Cnv(CopyNumber):
    """Calls from -2 to 2. `details` holds each patient's int8 calls for `gene_symbols()`.

    Attributes:
        genes: Driver genes, which get their call and whether they are amplified as features.
        marker_genes: Genes that get their call alone.
        min_coverage: The share of the panel, or else of the gene table, that a patient must have.
        panel: The only genes to use, so that panels and whole genomes give the same features.
        levels: `deep` keeps only calls of -2 and 2. `signs` counts those as -1 and 1.
        words: Calls that files write as words.
    """

    source_type = CnvSource
    models = ("linear", "snn", "mlp")
    may_be_flat = True
    misfit_cause = "The likely cause is another way of making calls, or samples of normal tissue."

    genes: Genes = ()
    marker_genes: Genes = ()
    min_coverage: float = Field(default=0.5, gt=0, le=1)
    panel: Genes = Field(default=(), exclude_if=lambda genes: not genes)
    levels: Levels = Field(default="all", exclude_if=lambda levels: levels == "all")
    words: dict[Text, Annotated[int, Field(ge=-2, le=2)]] = Field(
        default_factory=dict, exclude_if=lambda words: not words
    )

    @model_validator(mode="after")
    def _check_genes(self) -> Self:
        names = (*self.genes, *self.marker_genes)
        genes = find_genes(names)
        if len(set(genes)) < len(genes):
            raise ValueError("A gene is named twice. Remove one.")
        if outside := [names[at] for at in np.flatnonzero(~self._used_genes()[genes])]:
            raise ValueError(f"The panel lacks {some(outside, 50)}. Name only genes of the panel.")
        return self

    @staticmethod
    def gene_symbols() -> list[str]:
        """The gene of each call in `details`. A call that was not measured is `UNMEASURED`."""
        return list(gene_table().symbols)

    def read(self, source: CnvSource, reading: Reading) -> Inputs:
        from mmsub.modalities.cnv.calls import read_calls

        words = {value_key(word): call for word, call in (_FORMAT_WORDS | self.words).items()}
        return self.inputs_of(read_calls(source, reading, words), source, reading)

    def inputs_of(self, found: PatientCalls, source: CnvSource, reading: Reading) -> Inputs:
        """Check the calls and make their features. It changes `found.calls` in place."""
        calls, used = found.calls, self._used_genes()
        calls[:, ~used] = UNMEASURED
        covered = self._covered(calls, found.origin)
        for row in np.flatnonzero(~covered).tolist():
            reading.unusable(
                found.patients[row], f"under {self.min_coverage:.0%} of genes measured"
            )
        rows = plausible(found, np.flatnonzero(covered), source, self.levels, reading)
        if len(rows) < len(calls):
            calls = calls[rows]
        for level, merged in _MERGED[self.levels].items():
            calls[calls == level] = merged
        features = compact_features(calls, measurable_arms(used), self.genes, self.marker_genes)
        names = self.feature_names()
        if len(rows) and (absent := np.flatnonzero(np.isnan(features).all(axis=0))).size:
            log.warning(
                "%s has no calls for %s. Check that it is not cut off.",
                found.origin,
                some(names[feature] for feature in absent),
            )
        return Inputs([found.patients[row] for row in rows], features, names, details=list(calls))

    def _used_genes(self) -> Mask:
        used = np.full(len(gene_table()), not self.panel)
        used[find_genes(self.panel)] = True
        return used

    def _ranges(self) -> dict[str, tuple[float, float]]:
        return compact_ranges(measurable_arms(self._used_genes()), self.genes, self.marker_genes)

    def _covered(self, calls: Integers, origin: str) -> Mask:
        measured = np.array([np.count_nonzero(row != UNMEASURED) for row in calls])
        coverage = measured / (len(self.panel) or len(gene_table()))
        if len(calls) and coverage.max() < self.min_coverage:
            raise MmsubError(
                f"{origin} covers at most {coverage.max():.1%} of the "
                f"{'panel' if self.panel else 'protein-coding genes'} for any patient, and the "
                f"study needs {self.min_coverage:.0%}. Give the call of every tested gene, named "
                "by symbol, Entrez ID or Ensembl ID, and never fill in the others. A smaller "
                "panel needs a study that lists its genes under `panel`."
            )
        return coverage >= self.min_coverage


PLUGIN = Cnv
