"""The sections of a data file that name tables, and the rules for patient IDs."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from mmsub.settings import PathOrFrame, Settings, Text, Texts, _as_list


class TableSource(Settings):
    """One table: a file or, from Python, a DataFrame."""

    path: PathOrFrame
    sheet: Text | None = None
    id_column: Text | None = None
    decimal: Literal[".", ","] | None = None


class PickedRows(TableSource):
    """`rows` keeps only the rows that have one of the given values under each given heading."""

    rows: dict[Text, Texts] = Field(default_factory=dict)


class RecordsSource(PickedRows):
    """Tables with a row for each patient or sample. Several are joined by patient."""

    path: Annotated[tuple[PathOrFrame, ...], BeforeValidator(_as_list), Field(min_length=1)]


class Labels(RecordsSource):
    """Each patient's class. `values` maps the site's codes to the study's labels, or to null."""

    column: Text
    site_column: Text | None = None
    values: dict[Text, Text | None] = Field(default_factory=dict)


class SampleTable(PickedRows):
    """Which patient each sample or slide belongs to. `id_column` holds the patients."""

    sample_column: Text | None = None


class PatientIdRules(Settings):
    """How the names of samples and slides lead to patients."""

    table: SampleTable | None = None
    pattern: str | None = Field(default=None, max_length=500)
    ignore: Texts = ()

    @field_validator("pattern")
    @classmethod
    def _has_a_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and not re.compile(pattern).groups:
                raise ValueError(r"Put brackets round the patient's ID, as in '^(P\d+)-'.")
        except re.error as error:
            raise ValueError(f"Not a regular expression: {error}. Fix it.") from None
        return pattern
