"""What the trainer needs to know about a network: its settings, its module and its examples."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, ValidationError, model_validator

from mmsub._util.arrays import Arrays, Floats, Integers, log_prior
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.terms import Specs, Terms
from mmsub.settings import Settings, unknown_name
from mmsub.study import Study

if TYPE_CHECKING:
    from torch import Tensor, nn

type Remedy = Literal["none", "oversample", "stratified", "loss_weights"]
MAX_CANDIDATES = 32
# An alias is evaluated late, so a network can name its module's type without importing torch.
type Module = nn.Module
# The arguments of the module: NumPy arrays, anything with `to(device)`, or either one `Deferred`.
type Batch = tuple[Any, ...]
type Batcher = Callable[[Integers], Batch]
type SetupSpecs = tuple[Specs, dict[str, Any]]
Width = Annotated[int, Field(ge=1, le=16384)]
Widths = Annotated[tuple[Width, ...], Field(max_length=16)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Deferred:
    """Part of a batch, read on a thread while the batch before trains. It must draw nothing."""

    read: Callable[[], Any]


def balancing_weights(class_counts: Integers) -> Floats:
    """A weight for each class that makes them equal, and averages 1 over the patients."""
    return class_counts.sum() / len(class_counts) / np.maximum(class_counts, 1)


def class_weights(remedy: Remedy, class_counts: Integers) -> Floats:
    """How much a patient of each class counts in training."""
    return np.ones(len(class_counts)) if remedy == "none" else balancing_weights(class_counts)


def class_statistics(class_counts: Integers) -> Arrays:
    """The part of every `setup` that describes the classes."""
    return {"class_counts": class_counts, "log_prior": log_prior(class_counts)}


def epoch_batches(
    labels: Integers,
    remedy: Remedy,
    class_counts: Integers,
    *,
    batch_size: int,
    generator: np.random.Generator,
) -> list[Integers]:
    """The rows of each batch of one epoch. Batches differ in size by one at most."""
    rows = generator.permutation(len(labels))
    if remedy in ("oversample", "stratified"):
        weights = balancing_weights(class_counts)
        # Oversampling keeps all of the largest class. Stratifying keeps the epoch's length.
        expected = weights[labels] / (weights.min() if remedy == "oversample" else 1)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        # Rounding the running total gives each class its expected number to within one.
        running = np.floor(np.cumsum(expected[rows]) + generator.random()).astype(np.intp)
        rows = np.repeat(rows, np.diff(running, prepend=0))
    if remedy == "oversample":
        rows = generator.permutation(rows)
    count = -(-len(rows) // batch_size)
    # Dealing rows that are in class order gives every batch the same share of each class.
    return [rows[start::count] for start in range(count)]


class TrainingSettings(Settings):
    """In a round, each site trains the shared weights for `local_epochs`, and they are averaged.

    Attributes:
        patience: Stop after this many rounds without a lower held-out loss. The best round ships.
            With None, the last round ships.
        local_steps: In place of `local_epochs`, the batches that a site of any size takes.
        proximal: FedProx's mu: the pull of a site's weights towards the shared ones.
        server_optimiser: `adam` is FedAdam.
        mixed_precision: With None, float32 on any device, but for a pretrained encoder on a GPU.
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


class Network(TrainingSettings):
    """A torch module and the way to feed it.

    `module(*batch)` gives one row of logits for each patient, and a model's
    `module.represent(*batch)` one row of its intermediate representation.

    `inputs` are a modality's `Inputs`, or a fusion's `Outputs`. `setup` holds the study-wide
    statistics that were asked first; a fitted bundle holds them too, and can stand in for it.
    """

    # Whether a patient is one row of a batch, so that prediction can take many at once.
    row_per_patient: ClassVar[bool] = False
    # Whether it is large enough to train in mixed precision on a GPU unless the study says no.
    mixed_on_gpu: ClassVar[bool] = False

    @abstractmethod
    def build(self, setup: ArrayBundle, inputs: Any, study: Study, *, starting: bool) -> nn.Module:
        """Runs at a site and at prediction, with torch's generator seeded from the study.

        With `starting`, the weights are those that training starts from, equal at all sites.
        Without, those that train are about to be overwritten. Parameters without `requires_grad`
        neither travel nor ship, so they must always be right; a frozen BatchNorm keeps its
        statistics, and those of any other are averaged with the weights.
        """

    @abstractmethod
    def batcher(self, setup: ArrayBundle, inputs: Any, study: Study, *, learning: bool) -> Batcher:
        """A function from rows of `inputs`, which may repeat, to their batch.

        Only with `learning` may a patient's part depend on other patients, or on torch's
        generator, which is seeded. A site keeps the function for as long as it trains.
        """

    def setup_specs(self, setup: ArrayBundle, modality: str, terms: Terms) -> SetupSpecs | None:
        """The arrays and the `meta` of the statistics that it asks first. None leaves them free."""
        return None

    def stages(self) -> list[Self]:
        """Each stage trains for up to `rounds`, from the best weights of the one before."""
        return [self]

    def losses(self, module: nn.Module, batch: Batch, labels: Tensor) -> Tensor:
        """The training loss of each patient."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(module(*batch), labels, reduction="none")


def dense_weights(*widths: int) -> int:
    return sum(before * after for before, after in itertools.pairwise(widths))


@dataclass(frozen=True)
class Examples:
    """Some of a site's patients, as a network takes them."""

    network: Network
    setup: ArrayBundle
    study: Study
    inputs: Any
    labels: Integers
    learning: bool

    @cached_property
    def batcher(self) -> Batcher:
        return self.network.batcher(self.setup, self.inputs, self.study, learning=self.learning)

    @property
    def prior_shift(self) -> Floats:
        """Added to the module's logits, it replaces the prior that training left in them.

        Version 0.1.0 stored that very prior as `log_prior`, so its models are not shifted.
        """
        counts = self.setup["class_counts"]
        trained = log_prior(counts * class_weights(self.network.imbalance, counts))
        return self.setup["log_prior"] - trained
