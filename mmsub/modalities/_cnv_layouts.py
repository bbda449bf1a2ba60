"""The layouts of copy-number tables: genes as rows, samples as rows, or one call a row."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mmsub.errors import MmsubError
from mmsub.modalities._cnv_scale import Caller, CnvSource
from mmsub.modalities._genes import UNKNOWN_GENE, gene_table
from mmsub.readers.matrices import open_matrix, read_blocks, select_columns
from mmsub.readers.reading import Reading
from mmsub.readers.records import find_id_column
from mmsub.readers.sheets import Sheet
from mmsub.readers.spelling import heading_key
from mmsub.readers.tables import ID_HEADINGS, PATIENT_HEADINGS, ROW_NUMBER_HEADINGS
from mmsub.types import Integers

GENE_HEADINGS = (
    *("hugosymbol", "genesymbol", "symbol", "gene", "genes", "genename", "hgncsymbol", "name"),
    *("entrezgeneid", "entrezid", "entrez", "locusid", "geneid"),
    *("ensemblgeneid", "ensemblid", "ensembl"),
)
GENE_ANNOTATIONS = (
    *GENE_HEADINGS,
    *("cytoband", "description", "chromosome", "chrom", "chr", "start", "end", "strand"),
    *("note", "notes", "comment", "comments", "remarks"),
)
_VALUE_HEADINGS = ("value", "call", "cna", "alteration", "copynumber")
_SEGMENT_HEADINGS = ("segmean", "segmentmean")
_MOST_NUMBERED_SAMPLES = 5000
_CALL = re.compile(r"-?\d([.,]\d*)?|NA|")
_GCT_VERSION = re.compile(r"#1\.[23]")


@dataclass(frozen=True)
class FileCalls:
    """Calls as the file has them: genes by samples, with repeats and unknown genes.

    Attributes:
        gene_names: One list for each column that names the genes.
        are_samples: False if the file says that `samples` are patients.
    """

    origin: str
    gene_names: Sequence[Sequence[str]]
    samples: Sequence[str]
    calls: Integers
    are_samples: bool = True


def read_calls(source: CnvSource, reading: Reading) -> FileCalls:
    sheet = open_matrix(source, reading, GENE_HEADINGS)
    keys = [heading_key(heading) for heading in sheet.headings[: sheet.named_width]]
    if any(key in _SEGMENT_HEADINGS for key in keys):
        raise MmsubError(f"{sheet.origin} holds segments. Make calls per gene, as GISTIC2 does.")
    caller = Caller(source, sheet.origin)
    id_keys = [heading_key(source.id_column)] if source.id_column else ID_HEADINGS
    genes, samples, values = (
        [keys.index(key) for key in known if key in keys]
        for known in (GENE_HEADINGS, id_keys, _VALUE_HEADINGS)
    )
    if genes and samples and values:
        from mmsub.modalities._cnv_long import read_long

        names, sample_names, calls = read_long(sheet, source, caller, genes, samples[0], values[0])
        are_samples = keys[samples[0]] not in PATIENT_HEADINGS
        found = FileCalls(sheet.origin, names, sample_names, calls, are_samples)
    elif _headings_are_genes(sheet.headings, has_gene_column=bool(genes)):
        found = _samples_as_rows(sheet, source, caller, keys)
    else:
        found = _genes_as_rows(sheet, source, caller, keys)
    caller.check_whole_file()
    return found


def _headings_are_genes(headings: Sequence[str], *, has_gene_column: bool) -> bool:
    """A few samples can look like genes: C2 is a symbol, P1 an old one, and 1001 an Entrez ID."""
    could_be_entrez = len(headings) > _MOST_NUMBERED_SAMPLES and not has_gene_column
    spread = headings[:: 1 + len(headings) // 400]
    names = [name if could_be_entrez or not name.isdecimal() else "" for name in spread]
    genes, by_alias = gene_table().identify([names])
    return int(np.count_nonzero((genes != UNKNOWN_GENE) & ~by_alias)) > max(10, len(names) / 4)


def _text_first(sheet: Sheet, keys: Sequence[str], text: Collection[str]) -> tuple[Sheet, int]:
    """Move the columns whose keys are in `text` to the front, and count them."""
    columns = [column for column, key in enumerate(keys) if key in text]
    # The first column is text whatever its heading, unless it plainly holds values.
    holds_values = all(_CALL.fullmatch(cells[0]) for cells in sheet.preview)
    if 0 not in columns and not (columns and holds_values and keys[0] not in ROW_NUMBER_HEADINGS):
        columns.insert(0, 0)
    others = sorted(set(range(len(keys))) - set(columns))
    return select_columns(sheet, columns + others), len(columns)


def _read_grid(
    sheet: Sheet, source: CnvSource, caller: Caller, label_columns: int, skip_rows: int = 0
) -> tuple[list[list[str]], Integers]:
    labels: list[list[str]] = []
    calls = []
    for block in read_blocks(sheet, label_columns, decimal=source.decimal, skip_rows=skip_rows):

        def where(row: int, column: int, numbers: list[int] = block.row_numbers) -> str:
            heading = sheet.headings[label_columns + column]
            return f"{sheet.origin}, row {numbers[row]}, column {heading!r}"

        labels += block.labels
        calls.append(caller.calls(block.values, where))
    if not calls:
        raise MmsubError(f"{sheet.origin} has a header but no rows. Export or copy it again.")
    return labels, np.concatenate(calls)


def _genes_as_rows(sheet: Sheet, source: CnvSource, caller: Caller, keys: list[str]) -> FileCalls:
    sizes = []
    if len(sheet.above) == 2 and _GCT_VERSION.fullmatch(sheet.above[0][0]):
        sizes = [int(size) for size in " ".join(sheet.above[1]).split() if size.isdecimal()]
    # GCT 1.3 states how many columns and rows of annotations it has.
    if len(sizes) == 4:
        count, skip_rows = 1 + sizes[2], sizes[3]
    else:
        (sheet, count), skip_rows = _text_first(sheet, keys, GENE_ANNOTATIONS), 0
    labels, calls = _read_grid(sheet, source, caller, count, skip_rows)
    if sizes and sizes[0] != len(labels):
        raise MmsubError(
            f"{sheet.origin} states {sizes[0]:,} rows and has {len(labels):,}. "
            "Copy it again if it is cut off, or correct its second line."
        )
    naming = [at for at in range(count) if heading_key(sheet.headings[at]) in GENE_HEADINGS]
    names = [[cells[column] for cells in labels] for column in naming or [0]]
    return FileCalls(sheet.origin, names, sheet.headings[count : sheet.named_width], calls)


def _samples_as_rows(sheet: Sheet, source: CnvSource, caller: Caller, keys: list[str]) -> FileCalls:
    text = {*ID_HEADINGS, "studyid", heading_key(source.id_column or "id")}
    sheet, count = _text_first(sheet, keys, text)
    column = 0
    if count > 1 or source.id_column:
        column = find_id_column(sheet.origin, sheet.headings[:count], source.id_column)
    labels, calls = _read_grid(sheet, source, caller, count)
    return FileCalls(
        origin=sheet.origin,
        gene_names=[sheet.headings[count : sheet.named_width]],
        samples=[cells[column] for cells in labels],
        calls=calls.T,
        are_samples=heading_key(sheet.headings[column]) not in PATIENT_HEADINGS,
    )
