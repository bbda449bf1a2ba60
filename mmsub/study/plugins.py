"""The sections of a study file that name a `kind`: modalities, models and fusions."""

import importlib
import pkgutil
from abc import abstractmethod
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any, ClassVar, Self

from pydantic import Field, SerializeAsAny, field_validator

from mmsub._util.arrays import Floats
from mmsub.inputs import Inputs
from mmsub.readers.reading import Reading
from mmsub.settings import Settings, unknown_name

# Release 0.1.0 left these names to plug-ins, so one that is installed keeps its name.
_YIELDING = ("mutations", "segments")


class Plugin(Settings):
    """A section of a study file, together with the behaviour that it selects.

    The kind `x` is the `PLUGIN` of the module `<group>.x`, or else the class that the entry point
    `x` of that group names. Such a module must be quick to import: it imports torch late.
    """

    group: ClassVar[str]
    # The extras of mmsub that a site needs in order to run it.
    extras: ClassVar[tuple[str, ...]] = ()

    kind: str

    @classmethod
    def find(cls, kind: str) -> type[Self]:
        package = importlib.import_module(cls.group)
        built_in = [
            module.name
            for module in pkgutil.iter_modules(package.__path__)
            if not module.name.startswith("_")
        ]
        if kind in built_in and not (
            kind in _YIELDING and entry_points(group=cls.group, name=kind)
        ):
            return importlib.import_module(f"{cls.group}.{kind}").PLUGIN
        installed = entry_points(group=cls.group)
        if kind in installed.names:
            return installed[kind].load()
        problem = unknown_name("kind", kind, sorted({*built_in, *installed.names}))
        raise ValueError(f"{problem} Or install the plug-in that provides it.")

    @classmethod
    def from_section(cls, section: Any, *, default_kind: str) -> Self:
        """Build the plug-in from its section, which may also be just the name of a kind."""
        if isinstance(section, cls):
            return section
        if isinstance(section, str):
            section = {"kind": section}
        if not isinstance(section, dict | None):
            raise ValueError("Give the name of a kind, or 'key: value' lines.")
        section = {"kind": default_kind, **(section or {})}
        return cls.find(str(section["kind"])).model_validate(section)


class ModelSettings(Plugin):
    """What a study knows of a modality's model. `learning.base.Model` adds the learning."""

    group = "mmsub.models"
    # Whether every patient gets held-out logits, and not only those of the held-out fold.
    cross_fitted: ClassVar[bool] = False


class FusionSettings(Plugin):
    """What a study knows of its fusion. `learning.base.Fusion` adds the learning."""

    group = "mmsub.fusion"

    def check(self, classes: Sequence[str]) -> None:
        """Raise `ValueError` if the settings do not fit the study's classes."""


class Modality(Plugin):
    """Reads a site's files into inputs, and names the models that suit them.

    Its fields are its section of the study file. `source_type` is its section of a data file.
    """

    group = "mmsub.modalities"
    source_type: ClassVar[type[Settings]]
    models: ClassVar[tuple[str, ...]] = ("linear", "mlp")
    # Whether one patient's features may rightly show nothing, as a quiet tumour's do.
    may_be_flat: ClassVar[bool] = False
    # For the message that refuses features which are unlike a model's training data.
    misfit_cause: ClassVar[str] = "The likely cause is another assay, encoder or normalisation."

    optional: bool = False
    # Under differential privacy, the modalities share the budget in these proportions.
    budget_weight: float = Field(default=1, gt=0)
    model: SerializeAsAny[ModelSettings] = Field(default=None, validate_default=True)

    @field_validator("model", mode="before")
    @classmethod
    def _find_model(cls, section: Any) -> ModelSettings:
        model = ModelSettings.from_section(section, default_kind=cls.models[0])
        # A third party's model cannot be on the modality's list, so it is taken at its word.
        if type(model).__module__.startswith("mmsub.") and model.kind not in cls.models:
            raise ValueError(
                f"{model.kind!r} does not suit it. Use one of: {', '.join(cls.models)}."
            )
        return model

    @abstractmethod
    def read(self, source: Any, reading: Reading) -> Inputs:
        """Read the files that `source`, a `source_type`, names. No row may depend on another."""

    def columns_read(self) -> list[str] | None:
        """Every heading that it may read from a site's tables, or None if it may read any.

        A policy with `fields` refuses None. Return [] if it reads no columns of a patient's record.
        """
        return None

    def feature_names(self) -> list[str] | None:
        """The compact features' names, if the study alone decides them."""
        return None

    def feature_ranges(self) -> Floats | None:
        """Each compact feature's lowest and highest plausible value, if the study decides them.

        These are public: differential privacy scales by them. Without them it cuts each patient's
        features to unit length, which suits embeddings.
        """
        return None

    def most_features(self) -> int | None:
        """Where there are more compact features than this, a linear model chooses among them."""
        return None

    def check_for_privacy(self, name: str) -> None:
        """Raise `ValueError` if the settings lack something that differential privacy needs."""
