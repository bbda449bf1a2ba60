"""Reading segments: SEG, and the files of GDC, CNVkit, ASCAT and GATK."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.builds import BUILDS, CHROMOSOMES, STRIDE, Build, load_build
from mmsub.modalities.cnv.columns import Rows, find_column, read_rows
from mmsub.modalities.cnv.plausibility import Fault, Values, check_scale, refuse_if_most
from mmsub.modalities.cnv.profiles import Profile
from mmsub.modalities.cnv.sample_sheets import SampleSheet, open_samples, origin_of
from mmsub.modalities.cnv.scale import CopyNumberSource, Scale, check_values
from mmsub.readers.matrices import GENE_HEADINGS, disagreement
from mmsub.readers.reading import Reading
from mmsub.readers.rows import Sheet
from mmsub.readers.spelling import parse_number

MAX_SEGMENTS = 50_000_000
CHROMOSOME_HEADINGS = ("chromosome", "chrom", "chr", "contig", "seqnames")
_STARTS = ("start", "locstart", "startpos", "startposition", "chromstart", "startbp")
_ENDS = ("end", "locend", "endpos", "endposition", "chromend", "endbp", "stop")
_PROBES = ("numprobes", "nummark", "nummarkers", "probes", "nprobes", "numpointscopyratio")
LOG2_HEADINGS = (
    *("segmentmean", "segmean", "log2", "log2ratio", "logratio", "logr", "meanlog2copyratio"),
    "cnlrmedian",
)
COPIES_HEADINGS = ("copynumber", "cn", "totalcn", "totalcopynumber", "tcn", "tcnem", "copies")
_ALLELES = (("nmajor", "majorcn", "majorcopynumber"), ("nminor", "minorcn", "minorcopynumber"))
_MUTATION_HEADINGS = ("variantclassification", "referenceallele", "tumorseqallele2")
_CHROMOSOME = re.compile(r"(?:chr)?_?0?(\d\d?|x)(?:[.,]0)?", re.IGNORECASE)
_NUMBERS = {name: number for number, name in enumerate(CHROMOSOMES)} | {"23": 22}
_LONGEST_GENE = 3_000_000
_FEWEST_PROBES = 4
# Callers that work in bins round a chromosome's end up.
_LARGEST_BIN = 1_000_000
_LEAST_SPAN, _MOST_OVERLAP = 0.7, 0.01
_PARTIAL = Fault(
    f"segments span under {_LEAST_SPAN:.0%} of the genome",
    "Give all of the caller's segments, the unchanged ones too.",
)


@dataclass(frozen=True)
class Segments:
    """The profile of each wanted patient whose segments are usable."""

    scale: Scale
    build: Build
    profiles: dict[str, Profile]


@dataclass(frozen=True)
class _Columns:
    """`values` are added up: the two alleles, where there is no total."""

    chromosome: int
    start: int
    end: int
    values: tuple[int, ...]
    probes: int | None
    scale: Scale


def _columns(sheet: Sheet, scale: Scale | None) -> _Columns | None:
    find = partial(find_column, sheet)
    chromosome, start, end = find(CHROMOSOME_HEADINGS), find(_STARTS), find(_ENDS)
    if chromosome is None or start is None or end is None:
        return None
    choices: list[tuple[Scale, Sequence[Sequence[str]]]] = [
        ("log2", [LOG2_HEADINGS]),
        ("absolute", [COPIES_HEADINGS]),
        ("absolute", _ALLELES),
        ("log2", [("value",)]),
    ]
    for stated, headings in sorted(choices, key=lambda choice: choice[0] != scale):
        values = tuple(column for keys in headings if (column := find(keys)) is not None)
        if len(values) == len(headings):
            return _Columns(chromosome, start, end, values, find(_PROBES), scale or stated)
    return None


def holds_segments(sheet: Sheet) -> bool:
    """CNVkit gives segments and single genes the same columns, so their lengths tell them apart."""
    columns = _columns(sheet, None)
    if columns is None or find_column(sheet, GENE_HEADINGS) is None:
        return columns is not None
    ends = [
        [parse_number(cells[column], ".") or 0 for column in (columns.start, columns.end)]
        for cells in sheet.preview
        if len(cells) > max(columns.start, columns.end)
    ]
    return any(end - start > _LONGEST_GENE for start, end in ends)


def open_copy_number(source: CopyNumberSource, reading: Reading) -> Iterator[SampleSheet]:
    for opened in open_samples(source, reading, (*GENE_HEADINGS, *CHROMOSOME_HEADINGS)):
        if find_column(opened.sheet, _MUTATION_HEADINGS) is not None:
            raise MmsubError(
                f"{opened.sheet.origin} is a list of mutations, not copy number. Name the file of "
                "copy number here. Mutations need a `mutations` modality in the study."
            )
        yield opened


def read_segments(
    sheets: Iterator[SampleSheet], source: CopyNumberSource, reading: Reading
) -> Segments:
    origin = origin_of(source, reading)
    if source.build is None:
        raise MmsubError(
            f"{origin} holds segments, which do not state their genome build. Add `build: hg19` or "
            "`build: hg38` beside the path in the data file."
        )
    build, scales, total = load_build(source.build), set[Scale](), 0
    samples: dict[str, dict[str, list[Floats]]] = {}
    for opened in sheets:
        columns = _columns(opened.sheet, source.scale)
        if columns is None or not holds_segments(opened.sheet):
            raise MmsubError(
                f"{opened.sheet.origin} does not hold segments. Give a SEG file, or the segments "
                "of GDC, CNVkit or ASCAT, with their headings."
            )
        scales.add(columns.scale)
        if opened.column is None and not opened.patient and columns.chromosome == 1:
            # SEG's first column names the sample, whatever its heading.
            opened = replace(opened, column=0)
        used = [columns.chromosome, columns.start, columns.end, *columns.values, columns.probes]
        for rows in read_rows(opened.sheet, [c for c in (*used, opened.column) if c is not None]):
            table, usable = _table(rows, columns, source)
            if (total := total + len(table)) > MAX_SEGMENTS:
                raise MmsubError(
                    f"{origin} is past the limit of {MAX_SEGMENTS:,} segments. Keep only the "
                    "samples that the study needs."
                )
            for patient, sample, own in opened.rows_by_sample(rows, reading):
                samples.setdefault(patient, {}).setdefault(sample, []).append(
                    table[own[usable[own]]]
                )
    if len(scales) > 1:
        raise MmsubError(f"{origin} mixes log2 ratios and copy numbers. Keep one kind of file.")
    scale = scales.pop() if scales else "log2"

    profiles = {}
    for patient, parts in samples.items():
        first, *others = (_in_order(np.concatenate(own)) for own in parts.values())
        if not all(np.array_equal(first, other) for other in others):
            reading.problems.add(disagreement(origin, patient, list(parts)))
        profiles[patient] = _profile(first, f"{origin}: sample {next(iter(parts))!r}")
    _check_build(list(profiles.values()), source.build, origin)
    return Segments(scale, build, _usable(profiles, scale, build, origin, reading))


def read_amplitudes(source: CopyNumberSource, reading: Reading) -> tuple[Build, dict[str, Profile]]:
    """Each patient's segments as centred log2 ratios."""
    if source.scale == "calls":
        raise MmsubError(
            f"{origin_of(source, reading)}: calls have no amplitudes. Give {reading.name} the "
            "segments' ratios or copy numbers, or remove it from the data file."
        )
    found = read_segments(open_copy_number(source, reading), source, reading)
    return found.build, {
        patient: replace(profile, values=profile.log2_ratios(found.scale))
        for patient, profile in found.profiles.items()
    }


def _table(rows: Rows, columns: _Columns, source: CopyNumberSource) -> tuple[Floats, Mask]:
    """Start, end, value and weight of each row, and which rows to use."""
    names, codes = rows.text(columns.chromosome)
    found = (_CHROMOSOME.fullmatch(name) for name in names)
    chromosomes = np.array([_NUMBERS.get(m[1].upper(), -1) if m else -1 for m in found])[codes]
    starts, ends = (rows.numbers(c, source.decimal) for c in (columns.start, columns.end))
    values = np.sum([rows.numbers(column, source.decimal) for column in columns.values], axis=0)
    check_values(values, columns.scale, lambda row: rows.where(row, columns.values[0]))
    usable = (chromosomes >= 0) & ~np.isnan(values)
    if (wrong := usable & ~((starts >= 0) & (starts <= ends) & (ends < STRIDE // 2))).any():
        raise MmsubError(
            f"{rows.where(int(wrong.argmax()), columns.end)}: the segment does not run from a "
            "start to an end on its chromosome. Correct the row."
        )
    weights: Floats = ends - starts + 1
    if columns.probes is not None:
        weights = rows.numbers(columns.probes, source.decimal)
        usable &= ~(weights < _FEWEST_PROBES)
    offsets = chromosomes * STRIDE
    return np.column_stack([offsets + starts, offsets + ends, values, weights]), usable


def _in_order(table: Floats) -> Floats:
    """Without repeated rows."""
    if np.isnan(table[:, 3]).any():
        table[:, 3] = table[:, 1] - table[:, 0] + 1
    return table if (np.diff(table[:, 0]) > 0).all() else np.unique(table, axis=0)


def _profile(table: Floats, where: str) -> Profile:
    starts, ends = table[:, :2].T.astype(np.int64)
    overlap = (np.maximum.accumulate(ends)[:-1] - starts[1:]).clip(0)
    if overlap.sum() > _MOST_OVERLAP * (ends - starts).sum():
        raise MmsubError(
            f"{where} has segments that overlap, as those of two samples or two callers do. Give "
            "each sample its own name, and name their column as `id_column` in the data file."
        )
    return Profile(starts, ends, table[:, 2], table[:, 3])


def _check_build(profiles: Sequence[Profile], stated: str, origin: str) -> None:
    """Each build has some chromosomes that are megabases longer than in the other."""
    furthest = np.zeros(len(CHROMOSOMES), dtype=np.int64)
    for profile in profiles:
        np.maximum.at(furthest, *np.divmod(profile.ends, STRIDE))
    past: dict[str, Integers] = {b: (furthest - load_build(b).lengths).clip(0) for b in BUILDS}
    best = min(past, key=lambda build: (past[build].max(), build != stated))
    if best != stated or past[stated].max() > _LARGEST_BIN:
        worst = past[stated].argmax()
        remedy = (
            f"They fit {best}. If the caller used it, write `build: {best}` in the data file."
            if past[best].max() <= _LARGEST_BIN
            else "They fit neither hg19 nor hg38. Lift every sample over to one of those."
        )
        raise MmsubError(
            f"{origin} has coordinates that contradict `build: {stated}`: a segment ends at "
            f"{furthest[worst]:,}, past the end of chromosome {CHROMOSOMES[worst]}. {remedy}"
        )


def _usable(
    profiles: dict[str, Profile], scale: Scale, build: Build, origin: str, reading: Reading
) -> dict[str, Profile]:
    faults: dict[str, Fault | None] = dict.fromkeys(profiles, _PARTIAL)
    values = []
    for patient, profile in profiles.items():
        if profile.lengths.sum() >= _LEAST_SPAN * build.lengths.sum():
            values.append(Values.of(profile.values, profile.median()))
            faults[patient] = values[-1].fault(scale)
    check_scale(origin, scale, values)
    refuse_if_most(origin, list(faults.values()))
    for patient, fault in faults.items():
        if fault:
            reading.unusable(patient, fault.reason)
    return {patient: profiles[patient] for patient, fault in faults.items() if not fault}
