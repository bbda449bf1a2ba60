"""The layouts of copy-number tables: genes as rows, samples as rows, or one call a row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from mmsub.errors import MmsubError
from mmsub.modalities._cnv_scale import Caller, CnvSource
from mmsub.modalities._genes import UNKNOWN_GENE, gene_table
from mmsub.readers.matrices import named_width, open_matrix, read_blocks
from mmsub.readers.reading import Reading
from mmsub.readers.records import find_id_column
from mmsub.readers.sheets import Sheet
from mmsub.readers.spelling import heading_key
from mmsub.readers.tables import ID_HEADINGS, PATIENT_HEADINGS
from mmsub.types import Integers

GENE_HEADINGS = (
    *("hugosymbol", "genesymbol", "symbol", "gene", "genes", "genename", "hgncsymbol", "name"),
    *("entrezgeneid", "entrezid", "entrez", "locusid", "geneid"),
    *("ensemblgeneid", "ensemblid", "ensembl"),
)
_ANNOTATIONS = ("cytoband", "description", "chromosome", "chrom", "chr", "start", "end", "strand")
_VALUE_HEADINGS = ("value", "call", "cna", "alteration", "copynumber")
_SEGMENT_HEADINGS = ("segmean", "segmentmean")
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
    keys = [heading_key(heading) for heading in sheet.headings[:50]]
    if any(key in _SEGMENT_HEADINGS for key in keys):
        raise MmsubError(f"{sheet.origin} holds segments. Make calls per gene, as GISTIC2 does.")
    caller = Caller(source, sheet.origin)
    id_keys = [heading_key(source.id_column)] if source.id_column else ID_HEADINGS
    roles = [
        [keys.index(key) for key in known if key in keys]
        for known in (GENE_HEADINGS, id_keys, _VALUE_HEADINGS)
    ]
    if all(roles):
        from mmsub.modalities._cnv_long import read_long

        genes, samples, values = roles
        names, sample_names, calls = read_long(sheet, source, caller, genes, samples[0], values[0])
        are_samples = keys[samples[0]] not in PATIENT_HEADINGS
        found = FileCalls(sheet.origin, names, sample_names, calls, are_samples)
    elif _share_of_genes(sheet.headings[1:400]) > 0.3 and keys[0] not in GENE_HEADINGS[:2]:
        found = _samples_as_rows(sheet, source, caller, keys)
    else:
        found = _genes_as_rows(sheet, source, caller, keys)
    caller.check_whole_file()
    return found


def _share_of_genes(names: Sequence[str]) -> float:
    """Samples called P1 or 1001 look like old symbols or Entrez IDs, so only many of them count."""
    genes, by_alias = gene_table().identify([names])
    return float(np.mean((genes != UNKNOWN_GENE) & ~by_alias)) if names else 0.0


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


def annotation_columns(headings: Sequence[str]) -> int:
    """How many leading columns are not samples. The first never is, though Xena calls it one."""
    known = (*GENE_HEADINGS, *_ANNOTATIONS)
    return 1 + len(list(takewhile(lambda heading: heading_key(heading) in known, headings[1:])))


def _genes_as_rows(sheet: Sheet, source: CnvSource, caller: Caller, keys: list[str]) -> FileCalls:
    count = annotation_columns(sheet.headings)
    naming = [column for column in range(count) if keys[column] in GENE_HEADINGS]
    skip_rows, stated_rows = 0, None
    if len(sheet.above) == 2 and _GCT_VERSION.fullmatch(sheet.above[0][0]):
        sizes = [int(size) for size in " ".join(sheet.above[1]).split() if size.isdecimal()]
        stated_rows = sizes[0] if sizes else None
        if len(sizes) == 4:
            count, skip_rows = 1 + sizes[2], sizes[3]
        naming = [0, *(column for column in naming if column < count)]
    labels, calls = _read_grid(sheet, source, caller, count, skip_rows)
    if stated_rows not in (None, len(labels)):
        raise MmsubError(
            f"{sheet.origin} states {stated_rows:,} rows and has {len(labels):,}. "
            "Copy it again if it is cut off, or correct its second line."
        )
    if not any(key in GENE_HEADINGS[:8] for key in keys[:count]) and keys[0] not in _ANNOTATIONS:
        naming = [0, *naming] if keys[0] or not naming else naming
    names = [[cells[column] for cells in labels] for column in dict.fromkeys(naming or [0])]
    return FileCalls(sheet.origin, names, sheet.headings[count : named_width(sheet)], calls)


def _samples_as_rows(sheet: Sheet, source: CnvSource, caller: Caller, keys: list[str]) -> FileCalls:
    leading = (*ID_HEADINGS, "studyid", heading_key(source.id_column or ""))
    count = 1 + max((column for column, key in enumerate(keys[:5]) if key in leading), default=0)
    column = 0
    if count > 1 or source.id_column:
        column = find_id_column(sheet.origin, sheet.headings[:count], source.id_column)
    labels, calls = _read_grid(sheet, source, caller, count)
    return FileCalls(
        origin=sheet.origin,
        gene_names=[sheet.headings[count : named_width(sheet)]],
        samples=[cells[column] for cells in labels],
        calls=calls.T,
        are_samples=keys[column] not in PATIENT_HEADINGS,
    )
