"""Whose rows are whose, in one file of many samples or in a folder with a file for each."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsub._util.arrays import Integers
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.columns import Rows, find_column
from mmsub.readers.folders import sample_files
from mmsub.readers.headings import ID_HEADINGS, PATIENT_HEADINGS
from mmsub.readers.matrices import open_matrix, patients_of
from mmsub.readers.reading import Reading, sample_name
from mmsub.readers.records import find_id_column
from mmsub.readers.rows import NoRowsError, Sheet
from mmsub.readers.sources import TableSource
from mmsub.readers.spelling import heading_key

_SAMPLE_HEADINGS = (*ID_HEADINGS, "gdcaliquot", "gdcaliquotid", "trackname")
_PLAIN_CNVKIT = re.compile(r"(?<!\.call)(?<!\.bintest)\.cns(\.gz)?$")


@dataclass(frozen=True)
class SampleSheet:
    """An opened file.

    Attributes:
        column: That which names each row's sample. Without one, the file's name does.
        patient: Set for a file of a folder, which is all that patient's.
    """

    sheet: Sheet
    source: TableSource
    column: int | None = None
    patient: str | None = None

    def rows_by_sample(self, rows: Rows, reading: Reading) -> Iterator[tuple[str, str, Integers]]:
        """Each wanted sample's patient, name and rows."""
        if (column := self.column) is None:
            if patient := self.patient or self._named_patient(reading):
                yield patient, self.sheet.origin, np.arange(len(rows.row_numbers))
            return
        names, codes = rows.text(column)
        order = np.argsort(codes, kind="stable")
        is_sample = heading_key(self.sheet.headings[column]) not in PATIENT_HEADINGS
        for name, own in zip(names, np.split(order, np.bincount(codes).cumsum()), strict=False):
            if name:
                for patient in patients_of([name], self.sheet.origin, reading, is_sample=is_sample):
                    yield patient, name, own
                continue
            for cells, others in rows.columns.values():
                if filled := [r for r in own if cells[others[r]].strip()]:
                    raise MmsubError(f"{rows.where(filled[0], column)} has no ID. Fill it in.")

    def _named_patient(self, reading: Reading) -> str | None:
        if not isinstance(self.source.path, Path):
            raise MmsubError(f"{self.sheet.origin} names no sample. Add a column `sample`.")
        name = sample_name(self.source.path.name)
        return next(iter(patients_of([name], self.sheet.origin, reading)), None)


def open_samples(
    source: TableSource, reading: Reading, keys: Collection[str], empty: set[str] | None = None
) -> Iterator[SampleSheet]:
    """`keys` are those of headings that show which line is the header.

    With `empty`, a folder's file may have no rows, and its patient is added to that.
    """
    if isinstance(source.path, Path) and source.path.is_dir():
        for patient, paths in sample_files(source.path, reading).items():
            # CNVkit leaves its bins and its own calls beside the segments.
            plain = [path for path in paths if _PLAIN_CNVKIT.search(path.name)]
            for own in (source.model_copy(update={"path": path}) for path in plain or paths):
                try:
                    yield SampleSheet(open_matrix(own, reading, keys), own, patient=patient)
                except NoRowsError:
                    if empty is None:
                        raise
                    empty.add(patient)
        return
    sheet = open_matrix(source, reading, keys)
    if source.id_column:
        yield SampleSheet(
            sheet, source, find_id_column(sheet.origin, sheet.headings, source.id_column)
        )
    else:
        yield SampleSheet(sheet, source, find_column(sheet, _SAMPLE_HEADINGS))


def origin_of(source: TableSource, reading: Reading) -> str:
    return str(source.path) if isinstance(source.path, Path) else f"The {reading.name} table"
