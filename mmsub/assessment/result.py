"""What an assessment finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmsub.assessment.calibration import ALL, Calibration
from mmsub.outputs import combination_names
from mmsub.parcel import Parcel

ALL_NAME = "all available"
PLAIN_NAME = "all available, by a plain sum"


@dataclass(frozen=True)
class Assessment:
    """The calibration and references go into the model, and the rest into the report.

    Attributes:
        figures: By the name of the combination, from the totals of held-out patients.
        sites: The patients and accuracy of each site that shares its own figures.
    """

    calibration: Calibration
    references: Mapping[str, Parcel]
    figures: Mapping[str, dict[str, Any]]
    sites: Mapping[str, dict[str, Any]] = field(default_factory=dict)


def name_of(combination: int, modalities: tuple[str, ...]) -> str:
    return ALL_NAME if combination == ALL else "+".join(combination_names(combination, modalities))
