"""What every kind of model provides."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from mmsub.errors import MmsubError
from mmsub.federation.steps import Steps
from mmsub.inputs import Inputs
from mmsub.parcel import Parcel
from mmsub.plugins import Plugin
from mmsub.privacy.plan import Releases
from mmsub.types import Floats, Integers

if TYPE_CHECKING:
    from mmsub.study import Study
    from mmsub.training import Training


@dataclass(frozen=True)
class Trained:
    """One modality's model.

    Attributes:
        final: What ships. Its array `log_prior` is the class prior that its logits carry.
        held_out: What gives logits for patients that it was not fitted on, with a `log_prior` too.
            It stays out of the model folder. With one held-out split, it is `final`.
        summary: JSON for the report. `curve` holds the training loss of each round.
    """

    final: Parcel
    held_out: Parcel
    summary: dict[str, Any] = field(default_factory=dict)


class Model(Plugin):
    """Turns one modality's inputs into logits. Its fields are the study's `model` section."""

    group = "mmsub.models"
    # Whether every patient gets held-out logits, and not only those of the held-out fold.
    cross_fitted: ClassVar[bool] = False

    @abstractmethod
    def train(self, modality: str, training: "Training") -> Steps[Trained]:
        """Runs at the coordinator, and learns from totals alone."""

    @abstractmethod
    def logits(self, fitted: Parcel, inputs: Inputs, study: "Study") -> Floats:
        """Patients by classes."""

    @abstractmethod
    def represent(self, fitted: Parcel, inputs: Inputs, study: "Study") -> Floats:
        """The intermediate representation: one row for each patient."""

    @abstractmethod
    def most_rounds(self) -> int:
        """The most round trips that `train` can take. Sites refuse more."""

    def held_out_logits(
        self, held_out: Parcel, inputs: Inputs, folds: Integers, study: "Study"
    ) -> Floats:
        """Logits of patients who were held out, given their inner folds."""
        return self.logits(held_out, inputs, study)

    def check_private_size(self, modality: str, study: "Study", width: int) -> None:
        """Raise if it is too large for differential privacy on `width` features: 0 if unknown."""

    def releases(self) -> Releases:
        """What `train` releases under differential privacy, with shares that add up to 1."""
        raise MmsubError(
            f"The {self.kind} model cannot be trained with differential privacy. Choose another "
            "model, or remove privacy.epsilon."
        )
