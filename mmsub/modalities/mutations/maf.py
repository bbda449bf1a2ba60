"""Reading a list of mutations in the Mutation Annotation Format, and who was sequenced."""

import re
from pathlib import Path

import numpy as np

from mmsub._util.arrays import Integers
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.columns import Rows, find_column, read_rows
from mmsub.modalities.cnv.genes import UNKNOWN_GENE, gene_table
from mmsub.modalities.cnv.sample_sheets import SampleSheet, open_samples, origin_of
from mmsub.modalities.mutations.source import MafSource
from mmsub.readers.headings import ID_HEADINGS
from mmsub.readers.matrices import GENE_HEADINGS, patients_of
from mmsub.readers.reading import Reading
from mmsub.readers.spelling import heading_key, some
from mmsub.readers.streams import file_chunks

_TRUNCATING = (
    *("nonsensemutation", "frameshiftdel", "frameshiftins", "splicesite"),
    *("translationstartsite", "denovostartoutofframe"),
    *("startcodonsnp", "startcodondel", "startcodonins"),
)
_CHANGING = (
    *("missensemutation", "inframedel", "inframeins", "nonstopmutation", "denovostartinframe"),
    *("stopcodondel", "stopcodonins"),
)
_OTHER = (
    *("silent", "intron", "3utr", "5utr", "3flank", "5flank", "igr", "rna", "lincrna"),
    *("spliceregion", "targetedregion", "unknown", "couldnotdetermine", "fusion", ""),
)
_EFFECTS = dict.fromkeys(_TRUNCATING, 1) | dict.fromkeys(_CHANGING, 0) | dict.fromkeys(_OTHER, -1)
_NOT_SOMATIC = ("germline", "wildtype", "loh")
_MOST_LIST_BYTES = 16 << 20
# In exomes, a few hundred mutations fall in almost as many genes.
_MUTATIONS_TO_JUDGE, _MUTATIONS_PER_PANEL_GENE, _LARGEST_PANEL = 100, 2, 2000


def read_mutations(source: MafSource, reading: Reading) -> dict[str, Integers]:
    """For each sequenced patient, a row for each mutation that changes a protein.

    Its columns are the gene, the position, and 1 if it truncates the protein.
    """
    origin, listed = origin_of(source, reading), _sequenced(source.sequenced)
    parts: dict[str, list[Integers]] = {}
    unmutated: set[str] = set()
    for opened in open_samples(source, reading, GENE_HEADINGS, unmutated):
        # cBioPortal's files list their samples above the header.
        for line in map(" ".join, opened.sheet.above):
            listed += line.split()[1:] if line.startswith("#sequenced_samples:") else []
        columns = _columns(opened)
        used = [column for column in (*columns, opened.column) if column is not None]
        for rows in read_rows(opened.sheet, used):
            table = _table(rows, *columns)
            for patient, _, own in opened.rows_by_sample(rows, reading):
                parts.setdefault(patient, []).append(table[own])
    # Sequencing a tumour twice seldom gives the very same list, so a patient's lists are joined.
    joined = {patient: np.unique(np.concatenate(own), axis=0) for patient, own in parts.items()}
    found = {patient: table[table[:, 2] >= 0] for patient, table in joined.items()}
    if not source.panel:
        _check_exomes(np.concatenate([[], *(table[:, 0] for table in found.values())]), origin)
    unmutated = unmutated.union(patients_of(listed, origin, reading)) - found.keys()
    reading.count("patients who were sequenced and have no row", len(unmutated))
    return found | {patient: np.empty((0, 3), np.int64) for patient in sorted(unmutated)}


def _columns(opened: SampleSheet) -> tuple[int, int, int | None, int | None]:
    """Those of the gene, the classification, the position and the status."""
    sheet = opened.sheet
    gene, effect = find_column(sheet, GENE_HEADINGS), find_column(sheet, ["variantclassification"])
    if gene is None or effect is None:
        raise MmsubError(
            f"{sheet.origin} is not a MAF file: it needs the columns Hugo_Symbol and "
            f"Variant_Classification, and has {some(sheet.headings)}. Convert a VCF with vcf2maf."
        )
    position = find_column(sheet, ["startposition", "start"])
    return gene, effect, position, find_column(sheet, ["mutationstatus"])


def _table(
    rows: Rows, gene: int, effect: int, position: int | None, status: int | None
) -> Integers:
    """The last column is -1 for a mutation that does not count."""
    names, codes = rows.text(effect)
    for code, name in enumerate(names):
        if heading_key(name) not in _EFFECTS:
            raise MmsubError(
                f"{rows.where(int((codes == code).argmax()), effect)}: {name[:100]!r} is not one "
                "of the format's classes, such as Missense_Mutation or Silent. Correct it."
            )
    effects = np.array([_EFFECTS[heading_key(name)] for name in names])[codes]
    if status is not None:
        names, codes = rows.text(status)
        effects[np.isin([heading_key(name) for name in names], _NOT_SOMATIC)[codes]] = -1
    names, codes = rows.text(gene)
    genes = gene_table().identify([names])[0][codes]
    effects[genes == UNKNOWN_GENE] = -1
    places = np.zeros(len(genes)) if position is None else rows.numbers(position, ".")
    return np.column_stack([genes, np.nan_to_num(places).astype(np.int64), effects])


def _sequenced(path: Path | None) -> list[str]:
    """The names in a plain list, or in one of cBioPortal's case lists."""
    if path is None:
        return []
    text = b"".join(file_chunks(path, sheet=None, max_bytes=_MOST_LIST_BYTES)).decode()
    if case_list := re.search(r"^case_list_ids:(.*)", text, re.MULTILINE):
        return case_list[1].split()
    lines = [line.strip(' \t,;"') for line in text.splitlines() if not line.startswith("#")]
    if any(re.search("[\t,;]", line) for line in lines):
        raise MmsubError(f"{path} has several columns. Keep only the sequenced samples' names.")
    return [line for line in lines if line and heading_key(line) not in ID_HEADINGS]


def _check_exomes(genes: Integers, origin: str) -> None:
    distinct = len(np.unique(genes))
    crowded = len(genes) >= max(_MUTATIONS_TO_JUDGE, _MUTATIONS_PER_PANEL_GENE * distinct)
    if crowded and distinct <= _LARGEST_PANEL:
        raise MmsubError(
            f"{origin} has {len(genes):,} mutations in only {distinct:,} genes, as a panel has. "
            "List the genes that were tested under `panel`, beside the path in the data file, so "
            "that the others do not count as unmutated."
        )
