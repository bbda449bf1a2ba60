"""What the trainer asks. Weights travel as one flat vector, cut into pieces."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.refusal import Code, Refusal
from mmsub.networks.task import Task
from mmsub.probabilities import log_prior, log_softmax
from mmsub.types import Arrays, Floats, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study

# A fitted network must fit in one protobuf message of 2 GB.
MAX_WEIGHTS = 500_000_000
PIECE = 1 << 23
MAX_PIECES = -(-MAX_WEIGHTS // PIECE)
_PROBED_WEIGHTS = 4096


class NetworkQuestion(Question):
    """With no `weights`, the network is as it starts."""

    task: Task
    weights: tuple[Attached, ...] = Field(default=(), max_length=MAX_PIECES)

    def scopes(self) -> list[Scope]:
        return self.task.scopes()

    @property
    def pieces(self) -> list[Floats]:
        return [parcel["values"] for parcel in self.weights]


class NetworkSize(NetworkQuestion):
    """How many weights travel, and a probe whose variance shows if sites start alike."""

    reads_patients = False

    def shapes(self, study: "Study") -> Shapes:
        return {"sites": (), "millions": (2,), "rest": (2,), "probe": (2,)}

    def answer(self, site: "Site") -> Arrays:
        from mmsub.networks.torch import weights

        module = weights.restore(self.task.examples(site)["training"], [])
        values = weights.flatten(module)
        sample = values[:: max(len(values) // _PROBED_WEIGHTS, 1)].astype(np.float64)
        probe = np.tanh(sample) @ np.cos(np.arange(len(sample)))
        trainable = sum(parameter.numel() for parameter in weights.trainable(module))
        # Split, because a large size from many sites would overflow a total.
        millions, rest = np.divmod([len(values), trainable], 10**6)
        return {
            "sites": np.array(1),
            "millions": millions,
            "rest": rest,
            "probe": np.array([probe, probe**2]),
        }


class WeightsArrived(NetworkQuestion):
    """Carries the first pieces of the weights. The site keeps them for the next question."""

    reads_patients = False

    def shapes(self, study: "Study") -> Shapes:
        return {}

    def answer(self, site: "Site") -> Arrays:
        # Asking for them keeps them from being made again.
        self.task.examples(site)
        return {}


class TrainedWeights(NetworkQuestion):
    """One piece of the weights after local training, times the site's count of patients."""

    round: int = Field(ge=0)
    start: int = Field(ge=0)
    length: int = Field(ge=1, le=PIECE)

    def shapes(self, study: "Study") -> Shapes:
        return {"weights": (self.length,), "count": (), "loss": ()}

    def answer(self, site: "Site") -> Arrays:
        from mmsub.networks.torch.local import train_locally

        examples = self.task.examples(site)["training"]
        if self.round >= examples.network.rounds:
            raise Refusal(Code.BEYOND_STUDY)
        key = (self.task.key, self.round, *(parcel.digest for parcel in self.weights))
        trained = site.cached(key, lambda: train_locally(examples, self.pieces, self._seed(site)))
        piece = trained.weights[self.start : self.start + self.length]
        return {
            "weights": piece * np.float32(trained.count),
            "count": np.array(trained.count),
            "loss": np.array(trained.loss * trained.count),
        }

    def _seed(self, site: "Site") -> int:
        """The same after a restart, so that every piece comes from the same training."""
        text = repr((site.study.seed, self.task.modality, self.round, list(site.cohort.patients)))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class HeldOutLoss(NetworkQuestion):
    """The log-loss under the study's own prior, comparable whatever the remedy for imbalance."""

    patients: int

    def scopes(self) -> list[Scope]:
        return [Scope(scope.modalities, self.patients) for scope in self.task.scopes()]

    def shapes(self, study: "Study") -> Shapes:
        return {"loss": (), "count": ()}

    def answer(self, site: "Site") -> Arrays:
        from mmsub.networks.torch.running import run_network

        examples, setup = self.task.examples(site)["held_out"], self.task.setup
        labels = examples.labels
        if not len(labels):
            return {"loss": np.array(0), "count": np.array(0)}
        shift = log_prior(setup["class_counts"]) - setup["log_prior"]
        scores = log_softmax(run_network(examples, self.pieces) + shift)
        return {
            "loss": -scores[np.arange(len(labels)), labels].sum(),
            "count": np.array(len(labels)),
        }
