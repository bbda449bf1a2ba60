"""Any table of numbers, such as methylation or expression."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub.inputs import Inputs
from mmsub.readers.headings import ID_HEADINGS, PATIENT_HEADINGS, ROW_NUMBER_HEADINGS
from mmsub.readers.matrices import (
    GENE_ANNOTATIONS,
    GENE_HEADINGS,
    disagreement,
    open_matrix,
    patients_of,
    read_blocks,
    select_columns,
)
from mmsub.readers.reading import Reading
from mmsub.readers.records import find_id_column
from mmsub.readers.rows import Sheet
from mmsub.readers.sources import TableSource
from mmsub.readers.spelling import heading_key, some, value_key
from mmsub.settings import Texts
from mmsub.study.plugins import Modality

MAX_NUMBERS = 1 << 28
_FEATURE_HEADINGS = (
    *GENE_HEADINGS,
    *("feature", "featureid", "probe", "probeid", "idref", "cpg", "entitystableid"),
    "compositeelementref",
)


class NumbersSource(TableSource):
    """A table of numbers. `patients_in` is needed only where the headings do not tell."""

    patients_in: Literal["rows", "columns"] | None = None


class NumberTable(Modality):
    """Each number is a feature.

    Attributes:
        columns: The features to use. Without it, every site must have exactly the same ones.
        range: The lowest and highest possible value. Anything outside is an error.
    """

    source_type = NumbersSource
    models = ("linear", "mlp", "snn")

    columns: Texts = ()
    range: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(map(value_key, self.columns))) < len(self.columns):
            raise ValueError("columns names one twice. Remove it.")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("Write range as [lowest, highest].")
        return self

    def columns_read(self) -> list[str] | None:
        return self.feature_names()

    def feature_names(self) -> list[str] | None:
        return list(self.columns) or None

    def feature_ranges(self) -> Floats | None:
        """Without `columns` there is one row, which holds for every feature."""
        return None if self.range is None else np.tile(self.range, (len(self.columns) or 1, 1))

    def check_for_privacy(self, name: str) -> None:
        if self.range is None:
            raise ValueError(
                f"With privacy.epsilon, modalities.{name} needs `range: [lowest, highest]`: the "
                "scale cannot be taken from the patients."
            )

    def read(self, source: NumbersSource, reading: Reading) -> Inputs:

        return read_numbers(self, source, reading)


def read_numbers(table: NumberTable, source: NumbersSource, reading: Reading) -> Inputs:
    sheet = open_matrix(source, reading, _FEATURE_HEADINGS)
    wanted = {value_key(name) for name in table.columns}
    are_samples = True
    if (source.patients_in or _find_patients(sheet, source, wanted, reading)) == "rows":
        column = find_id_column(sheet.origin, sheet.headings, source.id_column)
        are_samples = heading_key(sheet.headings[column]) not in PATIENT_HEADINGS
        kept = [
            at
            for at, name in enumerate(sheet.headings)
            if at != column and (value_key(name) in wanted if wanted else _is_feature(name))
        ]
        names = [sheet.headings[at] for at in kept]
        order = _order(names, table, sheet.origin)
        samples, values = _read(select_columns(sheet, [column, *kept]), 1, None, table, source)
    else:
        annotations = takewhile(lambda h: heading_key(h) in GENE_ANNOTATIONS, sheet.headings[1:])
        count = 1 + len(list(annotations))
        samples = sheet.headings[count : sheet.named_width]
        names, values = _read(sheet, count, wanted, table, source)
        order, values = _order(names, table, sheet.origin), values.T

    reading.check_allowed((names[at] for at in order), sheet.origin)
    rows_of = patients_of(samples, sheet.origin, reading, is_sample=are_samples)
    features = np.empty((len(rows_of), len(order)))
    patients: list[str] = []
    for patient, rows in rows_of.items():
        repeats = values[np.ix_(rows, order)]
        merged = np.fmax.reduce(repeats)
        if (repeats < merged).any():
            reading.problems.add(disagreement(sheet.origin, patient, [samples[r] for r in rows]))
        if np.isnan(merged).all():
            reading.unusable(patient, "every value is missing")
        else:
            features[len(patients)] = merged
            patients.append(patient)
    return Inputs(
        patients=patients,
        features=features[: len(patients)],
        feature_names=table.columns or [names[at] for at in order],
        layout="" if wanted else "\n".join(value_key(names[at]) for at in order),
    )


def _is_feature(heading: str) -> bool:
    return heading_key(heading) not in ("studyid", *ID_HEADINGS, *ROW_NUMBER_HEADINGS)


def _find_patients(sheet: Sheet, source: NumbersSource, wanted: set[str], reading: Reading) -> str:
    corner, *others = sheet.headings
    if wanted:
        return "rows" if wanted.intersection(map(value_key, others)) else "columns"
    if source.id_column:
        return "rows"

    def are_patients(names: Sequence[str]) -> bool:
        patients = [reading.ids.patient_of(name) or "" for name in names]
        return any(p.startswith("TCGA-") or p in (reading.wanted or ()) for p in patients)

    if are_patients([cells[0] for cells in sheet.preview]):
        return "rows"
    if are_patients(others) or heading_key(corner) in _FEATURE_HEADINGS:
        return "columns"
    if any(heading_key(heading) in ID_HEADINGS for heading in sheet.headings):
        return "rows"
    raise MmsubError(
        f"{sheet.origin} does not show where its patients are. Add `patients_in: rows` or "
        "`patients_in: columns` beside its path in the data file."
    )


def _read(
    sheet: Sheet,
    label_columns: int,
    wanted: set[str] | None,
    table: NumberTable,
    source: NumbersSource,
) -> tuple[list[str], Floats]:
    """`wanted` is None if the rows are patients. Otherwise it names the features, or is empty."""
    labels: list[str] = []
    parts = [np.empty((0, sheet.named_width - label_columns))]
    # A feature may well be called "mean".
    blocks = read_blocks(sheet, label_columns, decimal=source.decimal, skip_totals=wanted is None)
    for block in blocks:
        names = [cells[0] for cells in block.labels]
        rows = [at for at, name in enumerate(names) if not wanted or value_key(name) in wanted]
        values = block.values[rows]
        if table.range and (outside := (values < table.range[0]) | (values > table.range[1])).any():
            row, column = np.argwhere(outside)[0]
            raise MmsubError(
                f"{sheet.origin}, row {block.row_numbers[rows[row]]}, column "
                f"{sheet.headings[label_columns + column]!r}: {values[row, column]:g} is outside "
                f"the study's range, {list(table.range)}. Give the values on the study's scale."
            )
        labels += [names[at] for at in rows]
        parts.append(values)
        if len(labels) * values.shape[1] > MAX_NUMBERS:
            raise MmsubError(
                f"{sheet.origin} is past the limit of {MAX_NUMBERS:,} numbers. "
                "List the features to use under `columns` in the study."
            )
    return labels, np.concatenate(parts)


def _order(names: Sequence[str], table: NumberTable, origin: str) -> list[int]:
    """Where in `names` each feature is. The order never depends on the file's."""
    keys = [value_key(name) for name in names]
    position = {key: at for at, key in enumerate(keys)}
    if repeated := [names[position[key]] for key, times in Counter(keys).items() if times > 1]:
        raise MmsubError(f"{origin} has {some(repeated)} more than once. Keep one of each.")
    if absent := [name for name in table.columns if value_key(name) not in position]:
        raise MmsubError(
            f"{origin} lacks the study's {some(absent)}. Rename them if they are there, or add "
            "them with empty cells if your site does not measure them."
        )
    return [position[key] for key in list(map(value_key, table.columns)) or sorted(keys)]


PLUGIN = NumberTable
