"""The study file: what all sites agree on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    StringConstraints,
    field_validator,
    model_validator,
)

from mmsub._util.errors import MmsubError
from mmsub._util.files import shipped_configs
from mmsub.readers.spelling import value_key
from mmsub.settings import Settings, parse_settings, read_yaml, unknown_name, with_overrides
from mmsub.study.plugins import FusionSettings, Modality

MAX_CLASSES = 64
MAX_MODALITIES = 12
LEAST_EPSILON = 0.05
# A modality's name becomes a file name in the model folder.
ModalityName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
Label = Annotated[
    str,
    BeforeValidator(lambda label: str(label) if type(label) is int else label),
    StringConstraints(strip_whitespace=True, min_length=1),
]
AnyModality = Annotated[
    SerializeAsAny[Modality],
    BeforeValidator(lambda section: Modality.from_section(section, default_kind="table")),
]
# With one held-out split, a patient is in `training` or in `held_out`, never in both.
type Group = Literal["all", "training", "held_out"]


class Privacy(Settings):
    """What a study asks for. Each site's policy decides whether that is enough.

    Attributes:
        epsilon: With `delta`, the budget for all that one training releases about a patient.
            None means no differential privacy.
        colluding_sites: How many sites may share what they know with the coordinator before the
            masks or the noise of the others stop being enough.
        min_patients: The fewest patients that a total, or the difference of two, may cover.
    """

    epsilon: float | None = Field(default=None, ge=LEAST_EPSILON, le=50)
    delta: float = Field(default=1e-5, ge=1e-9, le=1e-2)
    masks: bool = True
    colluding_sites: int = Field(default=1, ge=0)
    min_patients: int = Field(default=10, ge=1)


class Study(Settings):
    """Classes, modalities, models, fusion and privacy."""

    name: str = "study"
    classes: tuple[Label, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    label_aliases: dict[Label, tuple[Label, ...]] = Field(default_factory=dict)
    excluded_labels: tuple[Label, ...] = ()
    modalities: dict[ModalityName, AnyModality] = Field(min_length=1, max_length=MAX_MODALITIES)
    fusion: SerializeAsAny[FusionSettings] = Field(default=None, validate_default=True)
    privacy: Privacy = Field(default_factory=Privacy)
    coverage: float = Field(default=0.9, gt=0, lt=1)
    inner_folds: int = Field(default=5, ge=2, le=20)
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @field_validator("modalities", mode="before")
    @classmethod
    def _kind_defaults_to_name(cls, sections: Any) -> Any:
        if not isinstance(sections, dict):
            return sections
        return {
            name: {"kind": name, **(section or {})} if isinstance(section, dict | None) else section
            for name, section in sections.items()
        }

    @field_validator("fusion", mode="before")
    @classmethod
    def _find_fusion(cls, section: Any) -> FusionSettings:
        return FusionSettings.from_section(section, default_kind="weighted_logits")

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        for name in self.label_aliases:
            if name not in self.classes:
                raise ValueError(f"label_aliases names {name!r}. Add it to classes, or remove it.")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes names a class twice. Remove one.")
        self.label_meanings()
        return self

    def label_meanings(self) -> dict[str, int | str]:
        """By `value_key` of a label: its class's position, or why its patients are left out."""
        meanings: dict[str, int | str] = {
            value_key(label): f"label {label} is excluded by the study"
            for label in self.excluded_labels
        }
        for position, name in enumerate(self.classes):
            for label in (name, *self.label_aliases.get(name, ())):
                if meanings.setdefault(value_key(label), position) != position:
                    raise ValueError(
                        f"The label {label!r} has two meanings: case, spaces, hyphens and leading "
                        "zeros do not tell labels apart. Keep one, or rename it."
                    )
        return meanings

    @model_validator(mode="after")
    def _check_plugins(self) -> Self:
        self.fusion.check(self.classes)
        if self.privacy.epsilon is not None:
            for name, modality in self.modalities.items():
                modality.check_for_privacy(name)
        return self

    @property
    def uses_networks(self) -> bool:
        plugins = (self.fusion, *(modality.model for modality in self.modalities.values()))
        return any("networks" in plugin.extras for plugin in plugins)

    @property
    def held_out_group(self) -> Group:
        """The patients who have held-out logits, and on whom the fusion is fitted.

        Under differential privacy, `all` means that each patient's own pull is taken out.
        """
        cross_fitted = all(modality.model.cross_fitted for modality in self.modalities.values())
        return "all" if cross_fitted else "held_out"

    @property
    def is_tested_in_sample(self) -> bool:
        """Whether a training's own figures are on patients that its models were fitted on."""
        return self.privacy.epsilon is not None and self.held_out_group == "all"


type StudyLike = Study | Mapping[str, Any] | Path | str


def load_study(study: StudyLike, overrides: Mapping[str, Any] | None = None) -> Study:
    """Load a study from a file, a shipped study's name or a mapping, with dotted-key overrides."""
    origin: object = "The study"
    if isinstance(study, Study):
        if not overrides:
            return study
        values = study.model_dump(mode="json")
    elif isinstance(study, Mapping):
        values = dict(study)
    else:
        origin = study
        values = read_yaml(_find_study_file(Path(study)))
    return parse_settings(Study, with_overrides(values, overrides or {}), origin=origin)


def _find_study_file(path: Path) -> Path:
    is_shipped_name = str(path) in (path.stem, f"configs/{path.stem}.yaml")
    if path.is_file() or not is_shipped_name:
        return path
    files = shipped_configs().glob("*.yaml")
    shipped = {file.stem: file for file in files if "example" not in file.stem}
    if path.stem not in shipped:
        hint = unknown_name("shipped study", path.stem, sorted(shipped))
        raise MmsubError(f"There is no study file {path}. {hint}")
    return shipped[path.stem]
