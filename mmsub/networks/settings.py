"""How a network is trained: the keys that every network's section shares."""

import itertools
import math
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, ValidationError, model_validator

from mmsub.networks.imbalance import Remedy
from mmsub.settings import Settings, unknown_name

MAX_CANDIDATES = 32


class TrainingSettings(Settings):
    """In a round, each site trains the shared weights for `local_epochs`, and they are averaged.

    Attributes:
        patience: Stop after this many rounds without a lower held-out loss. The best round ships.
            With None, the last round ships.
        local_steps: In place of `local_epochs`, the batches that a site of any size takes.
        proximal: FedProx's mu: the pull of a site's weights towards the shared ones.
        server_optimiser: `adam` is FedAdam.
        mixed_precision: With None, only on a GPU.
        private_steps: Under differential privacy, these take the place of the rounds.
        private_rate: The chance that a patient takes part in a private step.
        clip: The greatest length of a patient's gradient in a private step.
        candidates: Values to try for other keys. The lowest held-out loss decides.
    """

    rounds: int = Field(default=100, ge=1, le=10_000)
    patience: int | None = Field(default=5, ge=1)
    local_epochs: int = Field(default=1, ge=1, le=1000)
    local_steps: int | None = Field(default=None, ge=1, le=100_000)
    batch_size: int = Field(default=32, ge=1)
    optimiser: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    weight_decay: float = Field(default=0, ge=0)
    proximal: float = Field(default=0, ge=0)
    server_optimiser: Literal["average", "adam"] = "average"
    server_learning_rate: PositiveFloat = 3e-3
    imbalance: Remedy = "none"
    mixed_precision: bool | None = None
    private_steps: int = Field(default=60, ge=1, le=10_000)
    private_rate: float = Field(default=0.5, gt=0, le=1)
    private_learning_rate: PositiveFloat = 1e-2
    clip: PositiveFloat = 1
    candidates: dict[str, tuple[Any, ...]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_candidates(self) -> Self:
        known = [key for key in type(self).model_fields if key not in ("kind", "candidates")]
        for key in self.candidates:
            if key not in known:
                raise ValueError(f"candidates: {unknown_name('key', key, known)}")
        if not 1 <= math.prod(map(len, self.candidates.values())) <= MAX_CANDIDATES:
            raise ValueError(f"candidates must make from 1 to {MAX_CANDIDATES} combinations.")
        for number, choice in enumerate(self.choices()):
            try:
                self.variant(number)
            except ValidationError as error:
                raise ValueError(f"candidates: {choice}: {error.errors()[0]['msg']}") from None
        return self

    def choices(self) -> list[dict[str, Any]]:
        """Every combination of the candidates. With none, there is one, which changes nothing."""
        combinations = itertools.product(*self.candidates.values())
        return [dict(zip(self.candidates, values, strict=True)) for values in combinations]

    def variant(self, number: int) -> Self:
        """These settings with the values of one of `choices`."""
        if not self.candidates:
            return self
        return self.model_validate(self.model_dump(exclude={"candidates"}) | self.choices()[number])
