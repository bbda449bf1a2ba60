"""What the trainer asks. Weights travel as one flat vector."""

import hashlib
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from mmsub._util.arrays import Arrays, Floats, Integers, Shapes, log_softmax
from mmsub._util.parallel import in_blocks
from mmsub.federation.question import Attached, Kinds, Question, Scope
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.terms import Spec, Terms, modest
from mmsub.learning.base import check_models, held_out_at, is_built_in
from mmsub.networks.network import Examples, Network
from mmsub.study import Study

# A fitted network must fit in one protobuf message of 2 GB.
MAX_WEIGHTS = 500_000_000
_PROBED_WEIGHTS = 4096
_REACH_STEPS = 256
_WIDEST_REPRESENTATION = 1 << 16
_LARGEST_START = 100
# In learning rates.
_LONGEST_ADAM_STEP = 10


class Task(BaseModel):
    """A modality's network, or with no `modality` the fusion's. Its settings come from the study.

    Attributes:
        setup: The network's statistics, with the study-wide `class_counts` and the `log_prior`.
        patients: How many train it. For a fusion, `patients_with` says so for each modality.
        held_out: For a fusion, the modality models.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    modality: str | None
    candidate: int = Field(default=0, ge=0)
    stage: int = Field(default=0, ge=0, exclude_if=lambda stage: not stage)
    setup: Attached
    patients: int | None
    patients_with: dict[str, int] = Field(default_factory=dict)
    held_out: dict[str, Attached] = Field(default_factory=dict)

    def scopes(self) -> list[Scope]:
        if self.modality is not None:
            return [Scope((self.modality,), self.patients)]
        # A fusion has weights that only the patients with one modality move.
        parts = (Scope((name,), self.patients_with[name]) for name in self.held_out)
        return [Scope((), self.patients), *parts]

    @property
    def key(self) -> tuple[Any, ...]:
        models = tuple((name, bundle.digest) for name, bundle in self.held_out.items())
        return ("network", self.modality, self.candidate, self.stage, self.setup.digest, models)

    def network(self, study: Study) -> Network:
        section = study.fusion if self.modality is None else study.modalities[self.modality].model
        if not isinstance(section, Network) or self.candidate >= len(section.choices()):
            raise Refusal(Code.BEYOND_STUDY, "The study has no such network.")
        return section.variant(self.candidate).stages()[self.stage]

    def check(self, terms: Terms) -> bool:
        """Whether `setup` could be checked whole."""
        network: Any = self.network(terms.study)
        if self.modality is None:
            check_models(self.held_out, terms)
            widths = Spec((len(self.held_out),), 1, _WIDEST_REPRESENTATION, "i")
            terms.array(self.setup, "widths", widths)
            return False
        terms.require(not self.held_out, "other models beside a modality's network")
        found = network.setup_specs(self.setup, self.modality, terms)
        if not (found and is_built_in(network)):
            return False
        counts = Spec((terms.classes,), 0, 2**40, "i")
        specs = {**found[0], "class_counts": counts, "log_prior": modest(terms.classes)}
        terms.bundle(self.setup, specs, found[1] | {"modality": self.modality})
        return True

    def private_weights(self, terms: Terms) -> Spec:
        """Those of the network that the site builds itself, no further out than Adam can go."""

        def count() -> int:
            from mmsub.networks.torch import weights

            return len(weights.flatten(weights.restore(self.examples(terms.site)["all"])))

        network = self.network(terms.study)
        reach = _LARGEST_START + _LONGEST_ADAM_STEP * (
            network.private_learning_rate * network.private_steps
        )
        return Spec((terms.site.cached(("size", self.key), count),), -reach, reach)

    def examples(self, site: Site) -> dict[str, Examples]:
        """By group. A fusion's `training` patients are those that the models held out."""
        return site.cached(self.key, lambda: self._examples(site))

    def _examples(self, site: Site) -> dict[str, Examples]:
        groups: dict[str, tuple[Any, Integers]] = {}
        if self.modality is None:
            held_out = held_out_at(site, self.held_out)
            groups["training"] = (held_out.outputs, held_out.labels)
        else:
            inputs, labels = site.inputs(self.modality), site.labels_of(self.modality)
            for group in ("all", "training", "held_out"):
                (rows,) = site.members(group)[site.cohort.rows[self.modality]].nonzero()
                groups[group] = (inputs.take(rows), labels[rows])
        network = self.network(site.study)
        return {
            group: Examples(network, self.setup, site.study, *data, learning=group == "training")
            for group, data in groups.items()
        }


class NetworkQuestion(Question):
    """With no `weights`, the network is as it starts."""

    task: Task
    weights: tuple[Attached, ...] = Field(default=(), max_length=1)

    def scopes(self) -> list[Scope]:
        return self.task.scopes()

    def check(self, terms: Terms) -> None:
        self.task.check(terms)
        for bundle in self.weights:
            specs = {"values": Spec((min(bundle["values"].size, MAX_WEIGHTS),))}
            # Once, though several questions name them.
            terms.site.cached(("weights", bundle.digest), partial(terms.bundle, bundle, specs))

    @property
    def sent(self) -> Floats | None:
        """The weights. Before the first round there are none, and each site builds the same."""
        return self.weights[0]["values"] if self.weights else None


class NetworkSize(NetworkQuestion):
    """How many weights travel, and a probe whose variance shows if sites start alike."""

    reads_patients = False

    def shapes(self, study: Study) -> Shapes:
        return {"sites": (), "millions": (2,), "rest": (2,), "probe": (2,)}

    def answer(self, site: Site) -> Arrays:
        from mmsub.networks.torch import running, weights

        examples = self.task.examples(site)["training"]
        module, device = weights.restore(examples), running.device_of(examples)
        values = weights.flatten(module)
        # A private step must not fail, so a device that is missing or full has to show here.
        running.within_memory(lambda _: module.to(device), 1)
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


class TrainedWeights(NetworkQuestion):
    """How local training changed a span of the weights. With none sent, the weights themselves.

    The change is multiplied by the site's share of the task's patients. Unless it is `wide`, it
    travels in 4 bytes a weight. The total of the sites' `reach` says whether that total can have
    left the range.
    """

    round: int = Field(ge=0)
    start: int = Field(default=0, ge=0)
    length: int = Field(ge=1, le=MAX_WEIGHTS)
    wide: bool = False

    def check(self, terms: Terms) -> None:
        super().check(terms)
        terms.require(self.round < self.task.network(terms.study).rounds, "so many rounds")
        terms.require((self.task.patients or 0) > 0, "training on no patients")
        if self.sent is not None:
            terms.require(self.start + self.length <= len(self.sent), "more weights than were sent")

    def halved(self) -> int:
        return 0 if self.wide else self.length

    def shapes(self, study: Study) -> Shapes:
        return {"weights": (self.length,), "reach": (), "count": (), "loss": ()}

    def answer(self, site: Site) -> Arrays:
        digests = (bundle.digest for bundle in self.weights)
        key = (self.task.key, self.task.patients, self.round, *digests)
        examples = self.task.examples(site)["training"]
        whole = site.cached(key, lambda: self._train(examples, self._seed(site)))
        return whole | {"weights": whole["weights"][self.start : self.start + self.length]}

    def _train(self, examples: Examples, seed: int) -> Arrays:
        from mmsub.networks.torch.local import train_locally

        trained = train_locally(examples, self.sent, seed)
        change, share = trained.weights, np.float32(trained.count / (self.task.patients or 1))

        def weigh(block: slice) -> float:
            own = change[block]
            if self.sent is not None:
                own -= self.sent[block]
            own *= share
            return np.maximum(own.max(), -own.min())

        return {
            "weights": change,
            # Rounded up, so that it says little more than whether the total fits.
            "reach": np.ceil(np.max(in_blocks(weigh, change)) * _REACH_STEPS) / _REACH_STEPS,
            "count": np.array(trained.count),
            "loss": np.array(trained.loss * trained.count),
        }

    def _seed(self, site: Site) -> int:
        """The same after a restart, so that every span comes from the same training."""
        text = repr((site.study.seed, self.task.modality, self.round, list(site.cohort.patients)))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class HeldOutLoss(NetworkQuestion):
    patients: int

    def scopes(self) -> list[Scope]:
        return [Scope(scope.modalities, self.patients) for scope in self.task.scopes()]

    def shapes(self, study: Study) -> Shapes:
        return {"loss": (), "count": ()}

    def answer(self, site: Site) -> Arrays:
        from mmsub.networks.torch.local import run_network

        examples = self.task.examples(site)["held_out"]
        labels = examples.labels
        if not len(labels):
            return {"loss": np.array(0), "count": np.array(0)}
        scores = log_softmax(run_network(examples, self.sent).astype(np.float64))
        return {
            "loss": -scores[np.arange(len(labels)), labels].sum(),
            "count": np.array(len(labels)),
        }


AVERAGING_QUESTIONS: Kinds = (NetworkSize, TrainedWeights, HeldOutLoss)
