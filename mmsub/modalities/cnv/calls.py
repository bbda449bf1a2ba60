"""From a table of genes, or from segments, to each patient's calls in the gene table's order."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.builds import STRIDE, Build
from mmsub.modalities.cnv.genes import UNKNOWN_GENE, UNMEASURED, gene_table
from mmsub.modalities.cnv.layouts import FileValues, GeneReader
from mmsub.modalities.cnv.plausibility import PatientCalls, Values, check_scale
from mmsub.modalities.cnv.profiles import Profile
from mmsub.modalities.cnv.sample_sheets import origin_of
from mmsub.modalities.cnv.scale import Caller, CnvSource, Scale, call, stronger, thresholds_for
from mmsub.modalities.cnv.segment_files import (
    holds_segments,
    open_copy_number,
    read_segments,
)
from mmsub.readers.matrices import disagreement
from mmsub.readers.reading import Reading

_DATE = re.compile(r"\d+[-/. ]+[A-Za-zä]{3,4}\b.*|[A-Za-z]{3}[-/ ]\d+|\d+[-/.]\d+[-/.]\d+.*")
_GENES_PER_BATCH = 512
# GISTIC2's defaults: a cap on log2 ratios, and the change of copies that counts.
_CAP, _NOISE = 1.5, 0.1
_SHORTEST_ARM = 10_000_000


def read_calls(source: CnvSource, reading: Reading, words: Mapping[str, int]) -> PatientCalls:
    origin, sheets = origin_of(source, reading), open_copy_number(source, reading)
    first = next(sheets, None)
    if first is None:
        return PatientCalls(origin, "calls", [], np.empty((0, len(gene_table())), np.int8), [])
    if holds_segments(first.sheet):
        segments = read_segments(chain([first], sheets), source, reading)
        calls = np.full((len(segments.profiles), len(gene_table())), UNMEASURED, dtype=np.int8)
        for row, profile in zip(calls, segments.profiles.values(), strict=True):
            found, near = profile.nearest(segments.build.places)
            own = _segment_calls(profile, segments.scale, segments.build, source)
            row[segments.build.placed] = np.where(near, own[found], UNMEASURED)
        values = [Values.of(p.values, p.median()) for p in segments.profiles.values()]
        return PatientCalls(origin, segments.scale, list(segments.profiles), calls, values)
    caller = Caller(source)
    reader = GeneReader(source, reading, caller, words if caller.scale == "calls" else {})
    return _table_calls(reader.read(first, sheets), caller, origin, reading)


def _segment_calls(profile: Profile, scale: Scale, build: Build, source: CnvSource) -> Integers:
    """A ratio is deep where it lies beyond the sample's most changed arm, as in GISTIC2."""
    if source.thresholds or scale in ("calls", "absolute"):
        thresholds = source.thresholds or thresholds_for(scale, profile.median())
        return call(profile.values, np.array(thresholds))
    change = 2 ** (profile.log2_ratios(scale).clip(-_CAP, _CAP) + 1) - 2
    arms = _arm_medians(profile, change, build)
    deep = (arms.min(initial=-_NOISE) - _NOISE, arms.max(initial=_NOISE) + _NOISE)
    return call(change, np.array([deep[0], -_NOISE, _NOISE, deep[1]]))


def _arm_medians(profile: Profile, change: Floats, build: Build) -> Floats:
    """Of the arms that are long enough and measured, with each segment weighted by its overlap."""
    zeros = np.arange(len(build.lengths)) * STRIDE
    edges = np.column_stack([zeros, zeros + build.centromeres, zeros + build.lengths])
    order = np.argsort(change)
    starts, ends = edges[:, :2].reshape(-1, 1), edges[:, 1:].reshape(-1, 1)
    overlaps = np.minimum(profile.ends[order], ends) - np.maximum(profile.starts[order], starts)
    below = overlaps.clip(0).cumsum(axis=1)
    below = below[below[:, -1] >= _SHORTEST_ARM]
    return change[order[(2 * below >= below[:, -1:]).argmax(axis=1)]]


def _table_calls(found: FileValues, caller: Caller, origin: str, reading: Reading) -> PatientCalls:
    chosen = np.array([column for own in found.columns.values() for column in own], dtype=np.intp)
    values, centres = [], np.zeros(found.held.shape[1])
    if caller.scale != "calls":
        values = [Values.of(caller.values(found.held[:, column])) for column in chosen]
        centres[chosen] = np.nan_to_num([own.centre for own in values])
        check_scale(origin, caller.scale, values)
    calls = caller.calls(found.held, centres)
    if found.lowest is not None:
        for row, lowest in zip(calls, caller.calls(found.lowest, centres), strict=True):
            row[:] = stronger(row, lowest)
    calls = _in_table_order(found.gene_names, calls, chosen, origin, reading)
    if len(chosen) > len(found.columns):
        firsts = np.cumsum([0, *map(len, found.columns.values())])[:-1]
        for first, (patient, own) in zip(firsts, found.columns.items(), strict=True):
            repeats = calls[first : first + len(own)]
            merged = repeats.max(axis=0)
            if ((repeats != merged) & (repeats != UNMEASURED)).any():
                names = [found.samples[column] for column in own]
                reading.problems.add(disagreement(origin, patient, names))
            calls[first] = merged
        calls, values = calls[firsts], [values[first] for first in firsts if values]
    return PatientCalls(origin, caller.scale, list(found.columns), calls, values)


def _in_table_order(
    gene_names: Sequence[Sequence[str]],
    file_calls: Integers,
    columns: Integers,
    origin: str,
    reading: Reading,
) -> Integers:
    table = gene_table()
    try:
        genes, by_alias = table.identify(gene_names)
    except ValueError as error:
        raise MmsubError(f"{origin}: {error}. Remove the column that is wrong.") from None
    unknown = np.flatnonzero(genes == UNKNOWN_GENE).tolist()
    dates = sum(any(_DATE.fullmatch(names[row]) for names in gene_names) for row in unknown)
    reading.count("genes dropped because a spreadsheet made a date of the symbol", dates)
    reading.count("genes dropped as non-coding, on Y or unknown", len(unknown) - dates)

    rows = np.flatnonzero(genes != UNKNOWN_GENE)
    rows = rows[np.argsort(genes[rows], kind="stable")]
    present, firsts, repeats = np.unique(genes[rows], return_index=True, return_counts=True)
    reading.count("genes found by an old symbol", len(np.setdiff1d(present, genes[~by_alias])))
    reading.count("repeats of a gene", len(rows) - len(present))
    reading.note(f"{len(present):,} of the gene table's {len(table):,} genes are in the file.")

    row_of = np.full(len(table), UNKNOWN_GENE)
    row_of[present] = rows[firsts]
    calls = np.empty((len(columns), len(table)), dtype=np.int8)
    # Small batches keep the transposition inside the processor's cache.
    for start in range(0, len(table), _GENES_PER_BATCH):
        wanted = row_of[start : start + _GENES_PER_BATCH]
        batch = file_calls[wanted]
        batch[wanted == UNKNOWN_GENE] = UNMEASURED
        calls[:, start : start + _GENES_PER_BATCH] = batch.T[columns]
    for at in np.flatnonzero(repeats > 1):
        own = rows[firsts[at] : firsts[at] + repeats[at]]
        own_calls = file_calls[own].take(columns, axis=1)
        # An old symbol may have belonged to another gene, so it yields to a call that is sure.
        sure = _strongest(own_calls[~by_alias[own]])
        calls[:, present[at]] = np.where(sure == UNMEASURED, _strongest(own_calls), sure)
    return calls


def _strongest(calls: Integers) -> Integers:
    highest = calls.max(axis=0, initial=UNMEASURED)
    lowest = np.where(calls == UNMEASURED, highest, calls).min(axis=0, initial=2)
    return np.where(highest == UNMEASURED, UNMEASURED, stronger(highest, lowest))
