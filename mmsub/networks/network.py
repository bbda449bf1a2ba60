"""What the trainer needs to know about a network."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from mmsub.networks.settings import TrainingSettings
from mmsub.parcel import Parcel
from mmsub.types import Integers

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mmsub.study import Study

# The arguments of the module: NumPy arrays, or anything with `to(device)`.
Batch: TypeAlias = tuple[Any, ...]
Batcher: TypeAlias = Callable[[Integers], Batch]


class Network(TrainingSettings):
    """A torch module and the way to feed it.

    `module(*batch)` gives one row of logits for each patient, and a model's
    `module.represent(*batch)` one row of its intermediate representation.

    `inputs` are a modality's `Inputs`, or a fusion's `Outputs`. `setup` holds the study-wide
    statistics that were asked first; a fitted parcel holds them too, and can stand in for it.
    """

    # Whether every layer sees one patient in each row, as Opacus's per-sample gradients need.
    # Otherwise a private step takes the patients one at a time.
    row_per_patient: ClassVar[bool] = False

    @abstractmethod
    def build(self, setup: Parcel, inputs: Any, study: "Study", *, starting: bool) -> "nn.Module":
        """Runs at a site and at prediction, with torch's generator seeded from the study.

        With `starting`, the weights are those that training starts from, equal at all sites.
        Without, those that train are about to be overwritten. Parameters without `requires_grad`
        neither travel nor ship, so they must always be right; a frozen BatchNorm keeps its
        statistics, and those of any other are averaged with the weights.
        """

    @abstractmethod
    def batcher(self, setup: Parcel, inputs: Any, study: "Study", *, learning: bool) -> Batcher:
        """A function from rows of `inputs`, which may repeat, to their batch.

        Only with `learning` may a patient's part depend on other patients, or on torch's
        generator, which is seeded. A site keeps the function for as long as it trains.
        """

    def losses(self, module: "nn.Module", batch: Batch, labels: "Tensor") -> "Tensor":
        """The training loss of each patient."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(module(*batch), labels, reduction="none")
