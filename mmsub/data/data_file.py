"""The data file: where a site's files are, and how they map to the study. It stays at the site."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from mmsub._util.device_names import device_name
from mmsub._util.errors import MmsubError, Problems
from mmsub.readers.sources import Labels, PatientIdRules, RecordsSource
from mmsub.settings import (
    PathOrFrame,
    Settings,
    Text,
    Texts,
    _as_list,
    parse_settings,
    read_yaml,
    unknown_name,
)
from mmsub.study import Study


class PatientColumns(RecordsSource):
    """Without a `path`, its columns are looked for in the labels and the clinical tables."""

    path: Annotated[tuple[PathOrFrame, ...], BeforeValidator(_as_list)] = ()


class Subgroups(PatientColumns):
    """Columns by which results are broken down. `cuts` makes bands of a column of numbers."""

    columns: Texts = Field(default=(), max_length=50)
    cuts: dict[Text, Annotated[tuple[float, ...], Field(min_length=1)]] = Field(
        default_factory=dict, max_length=50
    )

    @model_validator(mode="before")
    @classmethod
    def _just_headings(cls, section: object) -> object:
        return {"columns": section} if isinstance(section, str | list | tuple) else section


class FollowUp(PatientColumns):
    """The time to an event or to the last contact. `values` says which codes are events."""

    time: Text
    event: Text
    values: dict[Text, bool | None] = Field(default_factory=dict)


class DataFile(Settings):
    """A site's files. `load_data` turns each of `modalities` into that modality's source."""

    labels: Labels | None = None
    modalities: dict[str, SerializeAsAny[Any]] = Field(min_length=1)
    patient_ids: PatientIdRules = Field(default_factory=PatientIdRules)
    site_modalities: dict[Text, Texts] = Field(default_factory=dict)
    subgroups: Subgroups | None = None
    follow_up: FollowUp | None = None
    device: str | None = None

    @field_validator("device")
    @classmethod
    def _known_device(cls, text: str | None) -> str | None:
        try:
            return text and device_name(text)
        except MmsubError as error:
            raise ValueError(str(error)) from None


type DataLike = DataFile | Mapping[str, Any] | Path | str


def load_data(data: DataLike, study: Study) -> DataFile:
    """Load a data file for `study`. Its paths are relative to the file."""
    origin: object = "The data"
    context = {}
    if isinstance(data, str | Path):
        origin, context = data, {"folder": Path(data).parent}
        data = read_yaml(Path(data))
    if not isinstance(data, DataFile):
        values = dict(data) if isinstance(data, Mapping) else data
        data = parse_settings(DataFile, values, origin=origin, context=context)

    problems = Problems()
    sources: dict[str, Settings] = {}
    # One data file can serve several studies. A spare name is no typo if none is lacking.
    lacking = [name for name in study.modalities if name not in data.modalities]
    mistyped = any(
        not study.modalities[name].optional or get_close_matches(name, data.modalities)
        for name in lacking
    )
    spare = set() if mistyped else set(data.modalities)
    for name, section in data.modalities.items():
        if name in study.modalities:
            source_type = study.modalities[name].source_type
            if "path" in source_type.model_fields and not isinstance(section, dict | Settings):
                section = {"path": section}
            with problems.caught():
                where = f"{origin}: modalities.{name}"
                sources[name] = parse_settings(source_type, section, origin=where, context=context)
    named = [*data.modalities, *(name for held in data.site_modalities.values() for name in held)]
    for name in dict.fromkeys(named):
        if name not in study.modalities and name not in spare:
            problems.add(f"{origin}: {unknown_name('modality', name, list(study.modalities))}")
    if data.site_modalities and not (data.labels and data.labels.site_column):
        problems.add(f"{origin}: site_modalities needs the sites. Add labels.site_column.")
    problems.raise_if_any()
    return data.model_copy(update={"modalities": sources})
