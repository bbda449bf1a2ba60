"""A patient's clinical record: only the fields that the study lists."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, StringConstraints, model_validator

from mmsub._util.arrays import Floats
from mmsub.inputs import Inputs
from mmsub.modalities.clinical.fields import (
    HIDDEN_IF_EMPTY,
    UNITS,
    ClinicalField,
    ClinicalSource,
    Contradiction,
    check_contradiction,
)
from mmsub.readers.reading import Reading
from mmsub.readers.spelling import heading_key
from mmsub.study.plugins import Modality

__all__ = ["PLUGIN", "Clinical", "ClinicalField", "ClinicalSource"]

FieldName = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class Clinical(Modality):
    """`details` holds each patient's record: field name to category or number, where known."""

    source_type = ClinicalSource
    models = ("linear", "mlp", "text")
    # The commonest record lies close to the mean.
    may_be_flat = True

    fields: dict[FieldName, ClinicalField] = Field(min_length=1, max_length=500)
    contradictions: Annotated[tuple[Contradiction, ...], HIDDEN_IF_EMPTY] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for rule in self.contradictions:
            check_contradiction(rule, self.fields)
        owners: dict[str, str] = {}
        for name, field in self.fields.items():
            for heading in (name, *field.headings):
                if owners.setdefault(heading_key(heading), name) != name:
                    raise ValueError(f"Two fields go by the heading {heading!r}. Keep one.")
        return self

    def _ranges(self) -> list[tuple[str, tuple[float, float]]]:
        return [pair for name, f in self.fields.items() for pair in f.feature_ranges(name).items()]

    def columns_read(self) -> list[str]:
        """A plain unit after a heading is not listed. Any other could name another column."""
        plain = {unit for sizes in UNITS for unit in sizes}
        return [
            heading
            for name, field in self.fields.items()
            for heading in field.known_headings(name, None if field.unit in plain else field.unit)
        ]

    def feature_names(self) -> list[str]:
        return [name for name, _ in self._ranges()]

    def feature_ranges(self) -> Floats:
        return np.array([bounds for _, bounds in self._ranges()], dtype=np.float64)

    def field_columns(self) -> dict[str, slice]:
        """The features that belong to each field. They are missing together."""
        columns, start = {}, 0
        for name, field in self.fields.items():
            columns[name] = slice(start, start := start + len(field.feature_ranges(name)))
        return columns

    def encode(self, records: Sequence[Mapping[str, str | float]]) -> Floats:
        """The features of records such as those in `details`."""
        features = np.full((len(records), len(self._ranges())), np.nan)
        for name, columns in self.field_columns().items():
            if rows := [row for row, record in enumerate(records) if name in record]:
                encode = self.fields[name].encode
                features[rows, columns] = [encode(records[row][name]) for row in rows]
        return features

    def read(self, source: ClinicalSource, reading: Reading) -> Inputs:
        from mmsub.modalities.clinical.records import read_records

        records = read_records(self.fields, self.contradictions, source, reading)
        for patient in [patient for patient, record in records.items() if not record]:
            reading.unusable(patient, "every field is missing")
            del records[patient]
        details = list(records.values())
        return Inputs(
            list(records),
            self.encode(details),
            self.feature_names(),
            details=details,
            weights=source.weights,
        )


PLUGIN = Clinical
