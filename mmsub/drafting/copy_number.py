"""Drafting the `cnv` section that suits a file: for a whole genome or a panel, and its levels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsub._util.arrays import Integers, Mask
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv import UNMEASURED, Cnv, CnvSource
from mmsub.modalities.cnv.calls import read_calls
from mmsub.modalities.cnv.genes import MAX_GENES, gene_table
from mmsub.readers.reading import PatientIds, Reading
from mmsub.readers.spelling import is_missing
from mmsub.readers.tables import read_table


def draft_cnv(source: dict[str, Any], panels: Path) -> dict[str, Any]:
    """Raises where no study could use the file. `panels` may name each sample's panel."""
    parsed, reading = CnvSource.model_validate(source), Reading("cnv")
    found = read_calls(parsed, reading, {})
    calls = found.calls
    section: dict[str, Any] = {"genes": []}
    measured = (calls != UNMEASURED).sum(axis=0, dtype=np.int32)
    tested = np.flatnonzero(2 * measured >= len(calls))
    if len(tested) <= MAX_GENES:
        if panels.exists():
            tested = tested[_on_every_panel(calls[:, tested], found.patients, panels)]
        if not len(tested):
            raise MmsubError(f"{found.origin} shows no gene that every sample was tested for.")
        section["panel"] = [gene_table().symbols[gene] for gene in tested]
    elif (share := len(tested) / len(gene_table())) < 0.6:
        section["min_coverage"] = round(0.8 * share, 2)
    shallow, deep = (any((np.abs(row) == level).any() for row in calls) for level in (1, 2))
    if shallow != deep:
        section["levels"] = "deep" if deep else "signs"
    Cnv.model_validate({"kind": "cnv", **section}).inputs_of(found, parsed, reading)
    return section


def _on_every_panel(calls: Integers, samples: Sequence[str], panels: Path) -> Mask:
    """A gene that a panel lacks may be written 0, and archives do not list the panels' genes.

    So where there are several panels, a gene counts as tested if each has found it altered.
    """
    table, ids = read_table(panels), PatientIds()
    columns = table.find(["cna", "gistic", "cna_consensus", "cna_rae"])
    if not columns or (calls == UNMEASURED).any():
        return np.ones(calls.shape[1], dtype=bool)
    panel_of = dict(
        zip(map(ids.patient_of, table.column(0)), table.column(columns[0]), strict=True)
    )
    own = np.array([panel_of.get(sample, "") for sample in samples])
    altered = [calls[own == name].any(axis=0) for name in set(own) if not is_missing(name)]
    return np.all(altered, axis=0) if len(altered) > 1 else np.ones(calls.shape[1], dtype=bool)
