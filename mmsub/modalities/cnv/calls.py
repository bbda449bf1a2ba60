"""From a file's calls to one row for each patient, in the gene table's order."""

import re

import numpy as np

from mmsub._util.arrays import Integers
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.genes import UNKNOWN_GENE, UNMEASURED, gene_table
from mmsub.modalities.cnv.layouts import FileCalls
from mmsub.modalities.cnv.scale import stronger
from mmsub.readers.matrices import disagreement, patients_of
from mmsub.readers.reading import Reading

_DATE = re.compile(r"\d+[-/. ]+[A-Za-zä]{3,4}\b.*|[A-Za-z]{3}[-/ ]\d+|\d+[-/.]\d+[-/.]\d+.*")
_GENES_PER_BATCH = 256


def patient_calls(found: FileCalls, reading: Reading) -> tuple[list[str], Integers]:
    """The wanted patients, and their calls: patients by genes."""
    columns = patients_of(found.samples, found.origin, reading, is_sample=found.are_samples)
    chosen = np.array([column for own in columns.values() for column in own], dtype=np.intp)
    calls = _in_table_order(found, chosen, reading)
    if len(chosen) == len(columns):
        return list(columns), calls
    firsts = np.cumsum([0, *map(len, columns.values())])[:-1]
    for first, (patient, own) in zip(firsts, columns.items(), strict=True):
        repeats = calls[first : first + len(own)]
        merged = repeats.max(axis=0)
        if ((repeats != merged) & (repeats != UNMEASURED)).any():
            names = [found.samples[column] for column in own]
            reading.problems.add(disagreement(found.origin, patient, names))
        calls[first] = merged
    return list(columns), calls[firsts]


def _in_table_order(found: FileCalls, columns: Integers, reading: Reading) -> Integers:
    table = gene_table()
    try:
        genes, by_alias = table.identify(found.gene_names)
    except ValueError as error:
        raise MmsubError(f"{found.origin}: {error}. Remove the column that is wrong.") from None
    unknown = np.flatnonzero(genes == UNKNOWN_GENE).tolist()
    dates = sum(any(_DATE.fullmatch(names[row]) for names in found.gene_names) for row in unknown)
    reading.count("genes dropped because a spreadsheet made a date of the symbol", dates)
    reading.count("genes dropped as non-coding, on Y or unknown", len(unknown) - dates)

    # An old symbol may have belonged to another gene, so it yields to a row that is sure.
    usable = (genes != UNKNOWN_GENE) & ~(by_alias & np.isin(genes, genes[~by_alias]))
    reading.count("genes found by an old symbol", int((usable & by_alias).sum()))
    rows = np.flatnonzero(usable)
    rows = rows[np.argsort(genes[rows], kind="stable")]
    present, firsts, repeats = np.unique(genes[rows], return_index=True, return_counts=True)
    reading.count("repeats of a gene", len(genes) - len(unknown) - len(present))
    reading.note(f"{len(present):,} of the gene table's {len(table):,} genes are in the file.")

    row_of = np.full(len(table), UNKNOWN_GENE)
    row_of[present] = rows[firsts]
    calls = np.empty((len(columns), len(table)), dtype=np.int8)
    # Small batches keep the transposition inside the processor's cache.
    for start in range(0, len(table), _GENES_PER_BATCH):
        wanted = row_of[start : start + _GENES_PER_BATCH]
        batch = found.calls[wanted].take(columns, axis=1)
        batch[wanted == UNKNOWN_GENE] = UNMEASURED
        calls[:, start : start + _GENES_PER_BATCH] = batch.T
    for at in np.flatnonzero(repeats > 1):
        own = rows[firsts[at] : firsts[at] + repeats[at]]
        calls[:, present[at]] = _strongest(found.calls[own].take(columns, axis=1))
    return calls


def _strongest(calls: Integers) -> Integers:
    highest = calls.max(axis=0)
    lowest = np.where(calls == UNMEASURED, highest, calls).min(axis=0)
    return stronger(highest, lowest)
