"""What every fusion provides."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from mmsub.errors import MmsubError
from mmsub.federation.steps import Steps
from mmsub.outputs import Outputs
from mmsub.parcel import Parcel
from mmsub.plugins import Plugin
from mmsub.privacy.plan import Releases
from mmsub.types import Floats

if TYPE_CHECKING:
    from mmsub.study import Study
    from mmsub.training import Training


class Fusion(Plugin):
    """Joins the outputs of whichever modalities a patient has."""

    group = "mmsub.fusion"
    needs_representations: ClassVar[bool] = False

    @abstractmethod
    def train(self, held_out: Mapping[str, Parcel], training: "Training") -> Steps[Parcel]:
        """Fit on held-out patients, given each modality's `Trained.held_out`."""

    @abstractmethod
    def logits(self, fitted: Parcel, outputs: Outputs, study: "Study") -> Floats:
        """Patients by classes. Each patient has at least one modality."""

    @abstractmethod
    def most_rounds(self) -> int:
        """The most round trips that `train` can take. Sites refuse more."""

    def check(self, classes: Sequence[str]) -> None:
        """Raise `ValueError` if the settings do not fit the study's classes."""

    def releases(self) -> Releases:
        """What `train` releases under differential privacy, with shares that add up to 1."""
        raise MmsubError(
            f"The {self.kind} fusion cannot be trained with differential privacy. Use "
            "weighted_logits, or remove privacy.epsilon."
        )
