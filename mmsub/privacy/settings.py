"""The `privacy` section of a study."""

from pydantic import Field

from mmsub.settings import Settings


class Privacy(Settings):
    """What a study asks for. Each site's policy decides whether that is enough."""

    min_patients: int = Field(default=10, ge=1)
