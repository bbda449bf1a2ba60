"""Any table of numbers, such as methylation or expression."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub.inputs import Inputs
from mmsub.modalities.cnv.genes import gene_table
from mmsub.readers.folders import sample_files
from mmsub.readers.headings import ID_HEADINGS, PATIENT_HEADINGS, ROW_NUMBER_HEADINGS
from mmsub.readers.matrices import (
    FEATURE_HEADINGS,
    annotation_columns,
    disagreement,
    find_patients,
    note_skipped,
    open_matrix,
    patients_of,
    read_blocks,
    select_columns,
)
from mmsub.readers.reading import Reading
from mmsub.readers.records import find_id_column, no_column
from mmsub.readers.rows import Sheet
from mmsub.readers.sources import TableSource
from mmsub.readers.spelling import heading_key, is_summary, some, value_key
from mmsub.settings import Text, Texts
from mmsub.study.plugins import Modality

MAX_NUMBERS = 1 << 28
_MOST_FEATURES = 1000


class NumbersSource(TableSource):
    """A table of numbers, or a folder with one for each sample.

    Attributes:
        patients_in: Needed only where the headings do not tell.
        column: Which numbers to use, where each sample's file has several columns of them.
    """

    patients_in: Literal["rows", "columns"] | None = None
    column: Text | None = None


class NumberTable(Modality):
    """Each number is a feature.

    Attributes:
        columns: The features to use. Without it, every site must have exactly the same ones.
        range: The lowest and highest possible value. Anything outside is an error.
        max_features: In a wider table, a linear model chooses at most this many.
    """

    source_type = NumbersSource
    models = ("linear", "mlp", "snn")

    columns: Texts = ()
    range: tuple[float, float] | None = None
    max_features: int = Field(
        default=_MOST_FEATURES, ge=1, exclude_if=lambda most: most == _MOST_FEATURES
    )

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

    def most_features(self) -> int:
        return self.max_features

    def check_for_privacy(self, name: str) -> None:
        if self.range is None:
            raise ValueError(
                f"With privacy.epsilon, modalities.{name} needs `range: [lowest, highest]`: the "
                "scale cannot be taken from the patients."
            )

    def read(self, source: NumbersSource, reading: Reading) -> Inputs:
        return read_numbers(self, source, reading)


def read_numbers(table: NumberTable, source: NumbersSource, reading: Reading) -> Inputs:
    if isinstance(source.path, Path) and source.path.is_dir():
        origin = str(source.path)
        names, samples, rows_of, values = _read_folder(table, source, reading)
    else:
        sheet = open_matrix(source, reading, FEATURE_HEADINGS)
        origin, are_samples = sheet.origin, True
        if (source.patients_in or _find_patients(sheet, table, source, reading)) == "rows":
            column = find_id_column(sheet.origin, sheet.headings, source.id_column)
            are_samples = heading_key(sheet.headings[column]) not in PATIENT_HEADINGS
            names, samples, values = _read_rows(sheet, column, table, source)
        else:
            text = annotation_columns(sheet)
            note_skipped((sheet.headings[at] for at in text if at), reading)
            names, samples, values = _read_columns(sheet, text, table, source)
        rows_of = patients_of(samples, origin, reading, is_sample=are_samples)

    reading.check_allowed(names, origin)
    features = np.empty((len(rows_of), len(names)))
    patients: list[str] = []
    for patient, rows in rows_of.items():
        repeats = values[rows]
        merged = np.fmax.reduce(repeats)
        if (repeats < merged).any():
            reading.problems.add(disagreement(origin, patient, [samples[r] for r in rows]))
        if np.isnan(merged).all():
            reading.unusable(patient, "every value is missing")
        else:
            features[len(patients)] = merged
            patients.append(patient)
    return Inputs(
        patients=patients,
        features=features[: len(patients)],
        feature_names=table.columns or names,
        layout="" if table.columns else "\n".join(map(value_key, names)),
    )


def _find_patients(
    sheet: Sheet, table: NumberTable, source: NumbersSource, reading: Reading
) -> str:
    if table.columns:
        in_header = _wanted(table).intersection(map(value_key, sheet.headings[1:]))
        return "rows" if in_header else "columns"
    return "rows" if source.id_column else find_patients(sheet, reading, gene_table().are_symbols)


def _wanted(table: NumberTable) -> set[str]:
    return {value_key(name) for name in table.columns}


def _read_rows(
    sheet: Sheet, id_column: int, table: NumberTable, source: NumbersSource
) -> tuple[list[str], list[str], Floats]:
    """The features in their order, the samples, and samples by features."""
    wanted = _wanted(table)
    kept = [
        at
        for at, name in enumerate(sheet.headings)
        if at != id_column and (value_key(name) in wanted if wanted else _is_feature(name))
    ]
    names = [sheet.headings[at] for at in kept]
    order = _order(names, table, sheet.origin)
    samples, values = _read(select_columns(sheet, [id_column, *kept]), 1, None, table, source)
    return [names[at] for at in order], samples, values[:, order]


def _read_columns(
    sheet: Sheet, annotations: Iterable[int], table: NumberTable, source: NumbersSource
) -> tuple[list[str], list[str], Floats]:
    """As `_read_rows`, where the features are rows. The first column names them."""
    text = {0, *annotations}
    kept = [at for at in range(sheet.named_width) if at not in text]
    if source.column:
        kept = [at for at in kept if heading_key(sheet.headings[at]) == heading_key(source.column)]
        if not kept:
            raise MmsubError(no_column(sheet.origin, source.column, sheet.headings))
    names, values = _read(
        select_columns(sheet, [*sorted(text), *kept]), len(text), _wanted(table), table, source
    )
    order = _order(names, table, sheet.origin)
    return [names[at] for at in order], [sheet.headings[at] for at in kept], values[order].T


def _read_folder(
    table: NumberTable, source: NumbersSource, reading: Reading
) -> tuple[list[str], list[str], dict[str, list[int]], Floats]:
    """Also each patient's rows. A sample's file has a row for each feature."""
    names, samples, rows = list(table.columns), list[str](), list[Floats]()
    rows_of: dict[str, list[int]] = {}
    for patient, paths in sample_files(source.path, reading).items():
        for own in (source.model_copy(update={"path": path}) for path in paths):
            sheet = open_matrix(own, reading, FEATURE_HEADINGS)
            # In one sample's file, a column headed `count` or `mean` sums up no others.
            text = [at for at in annotation_columns(sheet) if not is_summary(sheet.headings[at])]
            found, columns, values = _read_columns(sheet, text, table, own)
            if len(columns) > 1:
                raise MmsubError(
                    f"{sheet.origin} has several columns of numbers: {some(columns)}. Name the one "
                    "to use as `column` beside the path in the data file."
                )
            if rows and found != names and [*map(value_key, found)] != [*map(value_key, names)]:
                raise MmsubError(
                    f"{sheet.origin} has other features than {samples[0]}. Make them all alike."
                )
            _check_size((len(rows) + 1) * len(found), str(source.path))
            names = found
            rows_of.setdefault(patient, []).append(len(rows))
            samples.append(sheet.origin)
            rows.append(values[0])
    return names, samples, rows_of, np.reshape(rows, (len(rows), len(names)))


def _is_feature(heading: str) -> bool:
    return heading_key(heading) not in ("studyid", *ID_HEADINGS, *ROW_NUMBER_HEADINGS)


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
        _check_size(len(labels) * values.shape[1], sheet.origin)
    return labels, np.concatenate(parts)


def _check_size(numbers: int, origin: str) -> None:
    if numbers > MAX_NUMBERS:
        raise MmsubError(
            f"{origin} is past the limit of {MAX_NUMBERS:,} numbers. "
            "List the features to use under `columns` in the study."
        )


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
