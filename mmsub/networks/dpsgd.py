"""Training under differential privacy: each step is one noisy sum of patients' gradients."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from pydantic import Field, PositiveFloat

from mmsub._util.arrays import Arrays, Mask, Shapes
from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Noise, PatientSum, Steps, UnformedRows, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.networks.fedavg import Fit, ServerAdam, fitted_bundle, measure
from mmsub.networks.network import Network, class_weights
from mmsub.networks.questions import NetworkQuestion, Task
from mmsub.study import Study

_MOST_WEIGHTS = 1 << 23


class StartingWeights(NetworkQuestion):
    reads_patients = False

    length: int = Field(ge=1, le=_MOST_WEIGHTS)

    def check(self, terms: Terms) -> None:
        super().check(terms)
        terms.require(self.task.private_weights(terms).shape == (self.length,), "this size")

    def shapes(self, study: Study) -> Shapes:
        return {"sites": (), "weights": (self.length,)}

    def answer(self, site: Site) -> Arrays:
        from mmsub.networks.torch import weights

        module = weights.restore(self.task.examples(site)["all"])
        return {"sites": np.array(1), "weights": weights.flatten(module)}


class PatientGradients(NetworkQuestion, PatientSum):
    """Each patient's gradient, over all of their patches or nodes, cut to the length `clip`."""

    batched = True

    clip: PositiveFloat

    def check(self, terms: Terms) -> None:
        self.task.check(terms)
        terms.require(self.task.modality is not None, "private steps of a fusion")
        terms.require(self.clip == self.task.network(terms.study).clip, "this clip")
        (bundle,) = self.weights
        terms.bundle(bundle, {"values": self.task.private_weights(terms)})

    def shapes(self, study: Study) -> Shapes:
        return {"gradient": self.weights[0]["values"].shape}

    def sensitivity(self) -> float:
        return self.clip

    def rows(self, site: Site, chosen: Mask) -> Iterator[UnformedRows]:
        from mmsub.networks.torch.gradients import PatientDifferentiator

        examples = self.task.examples(site)["all"]
        rows = np.flatnonzero(chosen[site.cohort.rows[str(self.task.modality)]])
        weights = class_weights(examples.network.imbalance, self.task.setup["class_counts"])
        build = partial(PatientDifferentiator, examples)
        # Where the gate hands over one patient at a time, each would keep a module.
        own = site.cached(("module", self.task.key), build) if len(site.cohort) > 1 else build()
        for block_rows, block in own.gradients(self.weights[0]["values"], rows):
            # Clipping would undo a weight on the loss, so the weight comes after it.
            factors = weights[examples.labels[block_rows]] / weights.max()
            block.scale(factors * self.clip / np.maximum(block.lengths(), self.clip))
            yield block


def refuse_too_large(name: str, weights: int, *, limit: int) -> None:
    if weights > limit:
        raise MmsubError(
            f"The {name} network is too large for differential privacy, which needs each "
            f"patient's own gradient: it has {weights:,} weights or more, and the limit is "
            f"{limit:,}. Make it narrower, or use the linear model."
        )


def dp_sgd(task: Task, network: Network, noise: Noise) -> Steps[Fit]:
    """A fixed number of steps. The mean of the later half ships, which evens out the noise."""
    size, trainable = yield from measure(task)
    refuse_too_large(str(task.modality), size, limit=_MOST_WEIGHTS)
    if trainable < size:
        raise MmsubError(
            f"The {task.modality} network has BatchNorm, which mixes patients and so breaks "
            "differential privacy. Use a network without it, or remove privacy.epsilon."
        )
    total = yield from ask(StartingWeights(task=task, length=size))
    weights = (total["weights"] / total["sites"]).astype(np.float32)
    adam = ServerAdam(size, learning_rate=network.private_learning_rate)
    averaged_from = network.private_steps // 2
    mean = np.zeros_like(weights)
    for step in range(network.private_steps):
        sent = (ArrayBundle({"values": weights}),)
        question = PatientGradients(task=task, weights=sent, clip=network.clip, noise=noise)
        gradient = (yield from ask(question))["gradient"]
        weights = weights * (1 - network.private_learning_rate * network.weight_decay)
        weights += adam.step(-gradient)
        if step >= averaged_from:
            mean += weights / (network.private_steps - averaged_from)
    return Fit(fitted_bundle(task, mean), summary={"weights": size})
