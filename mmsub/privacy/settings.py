"""The `privacy` section of a study."""

from pydantic import Field

from mmsub.settings import Settings


class Privacy(Settings):
    """What a study asks for. Each site's policy decides whether that is enough.

    Attributes:
        epsilon: With `delta`, the budget for all that one training releases about a patient.
            None means no differential privacy.
        colluding_sites: How many sites may share what they know with the coordinator before the
            masks or the noise of the others stop being enough.
        min_patients: The fewest patients that a total, or the difference of two, may cover.
    """

    epsilon: float | None = Field(default=None, ge=0.05, le=50)
    delta: float = Field(default=1e-5, ge=1e-9, le=1e-2)
    masks: bool = True
    colluding_sites: int = Field(default=1, ge=0)
    min_patients: int = Field(default=10, ge=1)
