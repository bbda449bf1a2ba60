"""The layouts of tables of genes: genes as rows, samples as rows, or one value a row."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from mmsub._util.arrays import Integers
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.columns import find_column, read_rows
from mmsub.modalities.cnv.genes import UNKNOWN_GENE, gene_table
from mmsub.modalities.cnv.sample_sheets import SampleSheet
from mmsub.modalities.cnv.scale import Caller, CnvSource
from mmsub.modalities.cnv.segment_files import COPIES_HEADINGS, LOG2_HEADINGS
from mmsub.readers.headings import ID_HEADINGS, PATIENT_HEADINGS, ROW_NUMBER_HEADINGS
from mmsub.readers.matrices import (
    GENE_HEADINGS,
    annotation_columns,
    note_skipped,
    patients_of,
    read_blocks,
    select_columns,
)
from mmsub.readers.reading import Reading
from mmsub.readers.records import find_id_column
from mmsub.readers.rows import Sheet
from mmsub.readers.spelling import heading_key, some

MAX_CALLS = 1 << 30
_VALUE_HEADINGS = ("value", "call", "cna", "cnv", "alteration", "ratio", "copyratio", "foldchange")
_MOST_NUMBERED_SAMPLES = 5000
_ROWS_PER_GENE = 1.5
_CALL = re.compile(r"-?\d([.,]\d*)?|NA|")
_GCT_VERSION = re.compile(r"#1\.[23]")


@dataclass(frozen=True)
class FileValues:
    """What `Caller.hold` made of a file: genes by samples, with repeats and unknown genes.

    Attributes:
        gene_names: One list for each column that names the genes.
        columns: The samples of each wanted patient.
        lowest: Where a sample may have several values in one row, `held` has the highest.
    """

    gene_names: Sequence[Sequence[str]]
    samples: Sequence[str]
    columns: Mapping[str, Sequence[int]]
    held: Integers
    lowest: Integers | None = None


@dataclass(frozen=True)
class GeneReader:
    """`words` gives the calls that are written as words, by `value_key`."""

    source: CnvSource
    reading: Reading
    caller: Caller
    words: Mapping[str, int]

    def read(self, first: SampleSheet, others: Iterable[SampleSheet]) -> FileValues:
        sheet = first.sheet
        keys = [heading_key(heading) for heading in sheet.headings[: sheet.named_width]]
        has_gene_column = find_column(sheet, GENE_HEADINGS) is not None
        if first.patient or (has_gene_column and self._value_column(sheet) is not None):
            return self._long(chain([first], others))
        if _headings_are_genes(sheet.headings, has_gene_column=has_gene_column):
            return self._samples_as_rows(sheet, keys)
        if has_gene_column and first.column is not None and keys[first.column] != "id":
            return self._long([first])
        return self._genes_as_rows(sheet, keys)

    def _value_column(self, sheet: Sheet) -> int | None:
        """Some callers write several: the scale says which is meant."""
        meant = {"absolute": COPIES_HEADINGS, "log2": LOG2_HEADINGS}.get(self.caller.scale, ())
        return find_column(sheet, (*meant, *_VALUE_HEADINGS, *COPIES_HEADINGS, *LOG2_HEADINGS))

    def _long_columns(self, opened: SampleSheet) -> tuple[list[int], int]:
        """Those that name the gene, and that of the values."""
        sheet = opened.sheet
        keys = [heading_key(heading) for heading in sheet.headings[: sheet.named_width]]
        genes = [keys.index(key) for key in GENE_HEADINGS if key in keys] or [0]
        if (value := self._value_column(sheet)) is not None:
            return genes, value
        named = {
            *genes,
            opened.column,
            *annotation_columns(sheet, self.words),
        }
        others = [at for at, key in enumerate(keys) if at not in named and key not in ID_HEADINGS]
        if len(others) != 1:
            raise MmsubError(
                f"{sheet.origin} has a row for each gene of a sample, and does not show which of "
                f"{some(sheet.headings)} holds the copy number. Head that column `value`."
            )
        return genes, others[0]

    def _long(self, sheets: Iterable[SampleSheet]) -> FileValues:
        """A gene and a sample without a row are unmeasured."""
        rows_of: dict[tuple[str, ...], int] = {}
        columns_of: dict[tuple[str, str], int] = {}
        unmeasured = self.caller.unmeasured
        highest: Integers = np.full((0, 0), unmeasured)
        negated_lowest = highest.copy()
        for opened in sheets:
            (genes, value), sample = self._long_columns(opened), opened.column
            used = [*genes, value] if sample is None else [*genes, value, sample]
            seen: list[Integers] = [np.empty(0, np.intp)]
            for rows in read_rows(opened.sheet, used):
                numbers = rows.numbers(value, self.source.decimal, self.words)
                held = self.caller.hold(numbers, partial(rows.where, column=value))
                gene_rows = _gene_rows([rows.text(column) for column in genes], rows_of)
                columns = np.full(len(held), -1)
                for patient, name, own in opened.rows_by_sample(rows, self.reading):
                    columns[own] = columns_of.setdefault((patient, name), len(columns_of))
                shape, wanted = (len(rows_of), len(columns_of)), columns >= 0
                if shape[0] * shape[1] > MAX_CALLS:
                    raise MmsubError(
                        f"{opened.sheet.origin} is past the limit of {MAX_CALLS:,} genes times "
                        "samples. Keep only the samples that the study needs."
                    )
                highest = _grown(highest, shape, unmeasured)
                negated_lowest = _grown(negated_lowest, shape, unmeasured)
                at = (gene_rows * highest.shape[1] + columns)[wanted]
                np.maximum.at(highest.reshape(-1), at, held[wanted])
                # The lowest integer, which stands for unmeasured, is its own negative.
                np.maximum.at(negated_lowest.reshape(-1), at, -held[wanted])
                if sample is None:
                    seen.append(gene_rows[~np.isnan(numbers)])
            _check_one_sample(np.concatenate(seen), opened.sheet.origin)
        by_patient: dict[str, list[int]] = {}
        for column, (patient, _) in enumerate(columns_of):
            by_patient.setdefault(patient, []).append(column)
        filled = np.s_[: len(rows_of), : len(columns_of)]
        return FileValues(
            gene_names=[list(names) for names in zip_longest(*rows_of, fillvalue="")] or [[]],
            samples=[name for _, name in columns_of],
            columns=by_patient,
            held=highest[filled],
            lowest=-negated_lowest[filled],
        )

    def _grid(
        self, sheet: Sheet, label_columns: int, skip_rows: int = 0
    ) -> tuple[list[list[str]], Integers]:
        labels: list[list[str]] = []
        held = []
        blocks = read_blocks(
            sheet, label_columns, decimal=self.source.decimal, skip_rows=skip_rows, words=self.words
        )
        for block in blocks:

            def where(row: int, column: int, numbers: list[int] = block.row_numbers) -> str:
                heading = sheet.headings[label_columns + column]
                return f"{sheet.origin}, row {numbers[row]}, column {heading!r}"

            labels += block.labels
            held.append(self.caller.hold(block.values, where))
        if not held:
            raise MmsubError(f"{sheet.origin} has a header but no rows. Export or copy it again.")
        return labels, np.concatenate(held)

    def _genes_as_rows(self, sheet: Sheet, keys: list[str]) -> FileValues:
        sizes = []
        if len(sheet.above) == 2 and _GCT_VERSION.fullmatch(sheet.above[0][0]):
            sizes = [int(size) for size in " ".join(sheet.above[1]).split() if size.isdecimal()]
        # GCT 1.3 states how many columns and rows of annotations it has.
        if len(sizes) == 4:
            count, skip_rows = 1 + sizes[2], sizes[3]
        else:
            text = annotation_columns(sheet, self.words)
            (sheet, count), skip_rows = _text_first(sheet, keys, text), 0
            if count == len(keys):
                raise MmsubError(
                    f"{sheet.origin} has no column of numbers. If it writes calls as words, the "
                    "study must list them under `words`."
                )
        labels, held = self._grid(sheet, count, skip_rows)
        if sizes and sizes[0] != len(labels):
            raise MmsubError(
                f"{sheet.origin} states {sizes[0]:,} rows and has {len(labels):,}. "
                "Copy it again if it is cut off, or correct its second line."
            )
        naming = [at for at in range(count) if heading_key(sheet.headings[at]) in GENE_HEADINGS]
        names = [[cells[column] for cells in labels] for column in naming or [0]]
        note_skipped(sheet.headings[0 if naming else 1 : count], self.reading)
        samples = sheet.headings[count : sheet.named_width]
        return FileValues(names, samples, patients_of(samples, sheet.origin, self.reading), held)

    def _samples_as_rows(self, sheet: Sheet, keys: list[str]) -> FileValues:
        id_column = self.source.id_column
        text = {*ID_HEADINGS, "studyid", heading_key(id_column or "id")}
        sheet, count = _text_first(sheet, keys, [at for at, key in enumerate(keys) if key in text])
        column = 0
        if count > 1 or id_column:
            column = find_id_column(sheet.origin, sheet.headings[:count], id_column)
        labels, held = self._grid(sheet, count)
        samples = [cells[column] for cells in labels]
        is_sample = heading_key(sheet.headings[column]) not in PATIENT_HEADINGS
        columns = patients_of(samples, sheet.origin, self.reading, is_sample=is_sample)
        return FileValues([sheet.headings[count : sheet.named_width]], samples, columns, held.T)


def _check_one_sample(genes: Integers, origin: str) -> None:
    if len(genes) > _ROWS_PER_GENE * len(np.unique(genes)):
        raise MmsubError(
            f"{origin} has several rows for most genes, and no column of samples. If it holds "
            "several samples, name their column as `id_column` in the data file. If it holds bins "
            "or exons, give the segments instead."
        )


def _gene_rows(
    columns: Sequence[tuple[list[str], Integers]], rows_of: dict[tuple[str, ...], int]
) -> Integers:
    combined = np.zeros(len(columns[0][1]), dtype=np.int64)
    for cells, codes in columns:
        combined = combined * len(cells) + codes
    _, firsts, inverse = np.unique(combined, return_index=True, return_inverse=True)
    names = ([cells[code] for code in codes[firsts].tolist()] for cells, codes in columns)
    rows = [rows_of.setdefault(name, len(rows_of)) for name in zip(*names, strict=True)]
    return np.array(rows)[inverse]


def _grown(held: Integers, shape: tuple[int, int], fill: np.integer) -> Integers:
    """Room for `shape`, with some to spare so that copying stays rare."""
    room = [
        (0, 0 if need <= have else need + need // 4 - have)
        for have, need in zip(held.shape, shape, strict=True)
    ]
    return np.pad(held, room, constant_values=fill) if np.any(room) else held


def _headings_are_genes(headings: Sequence[str], *, has_gene_column: bool) -> bool:
    """A few samples can look like genes: C2 is a symbol, P1 an old one, and 1001 an Entrez ID."""
    could_be_entrez = len(headings) > _MOST_NUMBERED_SAMPLES and not has_gene_column
    spread = headings[:: 1 + len(headings) // 400]
    names = [name if could_be_entrez or not name.isdecimal() else "" for name in spread]
    genes, by_alias = gene_table().identify([names])
    return int(np.count_nonzero((genes != UNKNOWN_GENE) & ~by_alias)) > max(10, len(names) / 4)


def _text_first(sheet: Sheet, keys: Sequence[str], text: Sequence[int]) -> tuple[Sheet, int]:
    """Move the columns of `text` to the front, and count them."""
    columns = list(text)
    # The first column is text whatever its heading, unless it plainly holds values.
    holds_values = all(_CALL.fullmatch(cells[0]) for cells in sheet.preview)
    if 0 not in columns and not (columns and holds_values and keys[0] not in ROW_NUMBER_HEADINGS):
        columns.insert(0, 0)
    others = sorted(set(range(len(keys))) - set(columns))
    return select_columns(sheet, columns + others), len(columns)
