"""The data file: where a site's files are, and how they map to the study. It stays at the site."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
)

from mmsub.errors import Problems
from mmsub.settings import Settings, read_yaml, unknown_name, validate

if TYPE_CHECKING:
    from mmsub.study import Study


def _resolve(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path()) / path.expanduser()


def _path_or_frame(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str | Path):
        return _resolve(Path(value), info)
    if "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame):
        return value
    raise ValueError("Give the path of one table.")


def _as_text(value: Any) -> Any:
    """YAML reads an unquoted `1` as a number, and `Yes` as a boolean."""
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


DataPath = Annotated[Path, AfterValidator(_resolve)]
PathOrFrame = Annotated[Any, PlainValidator(_path_or_frame)]
Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]


class TableSource(Settings):
    """One table: a file or, from Python, a DataFrame."""

    path: PathOrFrame
    sheet: Text | None = None
    id_column: Text | None = None
    decimal: Literal[".", ","] | None = None


class RecordsSource(TableSource):
    """Tables with a row for each patient or sample. Several are joined by patient."""

    path: Annotated[tuple[PathOrFrame, ...], BeforeValidator(_as_list), Field(min_length=1)]


class Labels(RecordsSource):
    """Each patient's class. `values` maps the site's codes to the study's labels, or to null."""

    column: Text
    site_column: Text | None = None
    values: dict[Text, Text | None] = Field(default_factory=dict)


class SampleTable(TableSource):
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
            raise ValueError(f"Not a regular expression: {error}. Mend it.") from None
        return pattern


class DataFile(Settings):
    """A site's files. `load_data` turns each of `modalities` into that modality's source."""

    labels: Labels | None = None
    modalities: dict[str, SerializeAsAny[Any]] = Field(min_length=1)
    patient_ids: PatientIdRules = Field(default_factory=PatientIdRules)
    site_modalities: dict[Text, Texts] = Field(default_factory=dict)


DataLike: TypeAlias = DataFile | Mapping[str, Any] | Path | str


def load_data(data: DataLike, study: "Study") -> DataFile:
    """Load a data file for `study`. Its paths are relative to the file."""
    origin: object = "The data"
    context = {}
    if isinstance(data, str | Path):
        origin, context = data, {"folder": Path(data).parent}
        data = read_yaml(Path(data))
    if not isinstance(data, DataFile):
        values = dict(data) if isinstance(data, Mapping) else data
        data = validate(DataFile, values, origin=origin, context=context)

    problems = Problems()
    sources: dict[str, Settings] = {}
    # One data file can serve several studies. A spare name is no typo if none is lacking.
    spare = set(data.modalities) if set(study.modalities) <= set(data.modalities) else set()
    for name, section in data.modalities.items():
        if name in study.modalities:
            source_type = study.modalities[name].source_type
            if "path" in source_type.model_fields and not isinstance(section, dict | Settings):
                section = {"path": section}
            with problems.caught():
                where = f"{origin}: modalities.{name}"
                sources[name] = validate(source_type, section, origin=where, context=context)
    named = [*data.modalities, *(name for held in data.site_modalities.values() for name in held)]
    for name in dict.fromkeys(named):
        if name not in study.modalities and name not in spare:
            problems.add(f"{origin}: {unknown_name('modality', name, list(study.modalities))}")
    if data.site_modalities and not (data.labels and data.labels.site_column):
        problems.add(f"{origin}: site_modalities needs the sites. Add labels.site_column.")
    problems.raise_if_any()
    return data.model_copy(update={"modalities": sources})
