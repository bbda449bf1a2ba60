"""What every modality provides."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, SerializeAsAny, field_validator

from mmsub.inputs import Inputs
from mmsub.models import Model
from mmsub.plugins import Plugin
from mmsub.settings import Settings
from mmsub.types import Floats

if TYPE_CHECKING:
    from mmsub.readers.reading import Reading


class Modality(Plugin):
    """Reads a site's files into inputs, and names the models that suit them.

    Its fields are its section of the study file. `source_type` is its section of a data file.
    """

    group = "mmsub.modalities"
    source_type: ClassVar[type[Settings]]
    models: ClassVar[tuple[str, ...]] = ("linear", "mlp")

    optional: bool = False
    # Under differential privacy, the modalities share the budget in these proportions.
    budget_weight: float = Field(default=1, gt=0)
    model: SerializeAsAny[Model] = Field(default=None, validate_default=True)

    @field_validator("model", mode="before")
    @classmethod
    def _find_model(cls, section: Any) -> Model:
        model = Model.from_section(section, default_kind=cls.models[0])
        # A third party's model cannot be on the modality's list, so it is taken at its word.
        if type(model).__module__.startswith("mmsub.") and model.kind not in cls.models:
            raise ValueError(
                f"{model.kind!r} does not suit it. Use one of: {', '.join(cls.models)}."
            )
        return model

    @abstractmethod
    def read(self, source: Any, reading: "Reading") -> Inputs:
        """Read the files that `source`, a `source_type`, names. No row may depend on another."""

    def columns_read(self) -> list[str] | None:
        """Every heading that it may read from a site's tables, or None if it takes them all.

        A site's policy can limit these.
        """
        return []

    def feature_names(self) -> list[str] | None:
        """The compact features' names, if the study alone decides them."""
        return None

    def feature_ranges(self) -> Floats | None:
        """Each compact feature's lowest and highest plausible value, if the study decides them.

        These are public: differential privacy scales by them. Without them it cuts each patient's
        features to unit length, which suits embeddings.
        """
        return None

    def check_for_privacy(self, name: str) -> None:
        """Raise `ValueError` if the settings lack something that differential privacy needs."""
