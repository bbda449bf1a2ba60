"""Federated averaging, as the coordinator runs it."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub._util.parallel import in_blocks
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.fixed_point import LARGEST_HALVED
from mmsub.federation.question import Question, Steps, ask
from mmsub.networks import questions
from mmsub.networks.network import Network
from mmsub.networks.questions import HeldOutLoss, NetworkSize, Task, TrainedWeights

# Empty until the first round has ended: each site builds the same start.
type Weights = tuple[ArrayBundle, ...]

_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.99
# Well above the rounding of a mean, which would otherwise move weights that no site has changed.
_SMALLEST_SCALE = 1e-6
_PROBE_TOLERANCE = 1e-5
# In 8 bytes a weight, the largest network would not fit in one reply.
WIDE_SPAN = 1 << 25


class ServerAdam:
    def __init__(self, size: int, *, learning_rate: float) -> None:
        self._learning_rate = learning_rate
        self._mean = np.zeros(size, np.float32)
        self._squares = np.zeros(size, np.float32)
        self._steps = 0

    def step(self, change: Floats) -> Floats:
        """What to add to the weights, given the direction in which they should move."""
        self._steps += 1
        self._mean += (1 - _MOMENTUM) * (change - self._mean)
        self._squares += (1 - _SQUARES_MOMENTUM) * (change**2 - self._squares)
        scale = np.sqrt(self._squares / (1 - _SQUARES_MOMENTUM**self._steps)) + _SMALLEST_SCALE
        return self._learning_rate / (1 - _MOMENTUM**self._steps) * self._mean / scale


@dataclass(frozen=True)
class Fit:
    """Trained weights with their `setup`. `held_out_loss` is infinite where it was not asked."""

    bundle: ArrayBundle
    held_out_loss: float = math.inf
    summary: dict[str, Any] = field(default_factory=dict)


def fitted_bundle(task: Task, weights: Floats) -> ArrayBundle:
    meta = {**task.setup.meta, "candidate": task.candidate}
    return ArrayBundle({**task.setup.arrays, "weights": weights}, meta)


def measure(task: Task) -> Steps[tuple[int, int]]:
    """How many weights travel, and how many of them, from the first, have gradients."""
    total = yield from ask(NetworkSize(task=task))
    name = task.modality or "fusion"
    sizes = (total["millions"] * 10**6 + total["rest"]) / total["sites"]
    mean, mean_square = total["probe"] / total["sites"]
    if (sizes % 1).any() or mean_square - mean**2 > _PROBE_TOLERANCE:
        raise MmsubError(
            f"The sites start the {name} network from different weights. Each should install the "
            "same versions of its libraries, and the same pretrained weights."
        )
    if sizes[0] > questions.MAX_WEIGHTS:
        raise MmsubError(
            f"The {name} network has {sizes[0]:,.0f} weights, over the limit of "
            f"{questions.MAX_WEIGHTS:,}. Make it narrower."
        )
    return int(sizes[0]), int(sizes[1])


def most_round_trips(network: Network) -> int:
    spans = math.ceil(questions.MAX_WEIGHTS / WIDE_SPAN)
    return 1 + len(network.stages()) * (network.rounds + 1) * (1 + spans)


def fedavg(task: Task, network: Network, *, held_out: int | None) -> Steps[Fit]:
    """`held_out` is how many patients judge each round. With None, the last round ships."""
    size, trainable = yield from measure(task)
    weights: Weights = ()
    curve: list[float] = []
    for number in range(len(network.stages())):
        stage = task.model_copy(update={"stage": number})
        weights, losses, best_round = yield from _rounds(
            stage, network, weights, curve, size=size, trainable=trainable, held_out=held_out
        )
    summary = {"weights": size, "curve": curve, "held_out_curve": losses, "best_round": best_round}
    bundle = fitted_bundle(task, weights[0]["values"])
    return Fit(bundle, losses[best_round - 1] if losses else math.inf, summary)


def _rounds(
    task: Task,
    network: Network,
    weights: Weights,
    curve: list[float],
    *,
    size: int,
    trainable: int,
    held_out: int | None,
) -> Steps[tuple[Weights, list[float], int]]:
    """The weights that ship, each round's held-out loss, and the round that they are from."""
    server = _Server(network, trainable)
    best, best_round = weights, 0
    losses: list[float] = []

    for number in range(network.rounds + 1):
        training = TrainedWeights(task=task, weights=weights, round=number, length=size)
        asked = [training] if number < network.rounds else []
        judges: list[Question] = []
        if held_out is not None and number:
            judges.append(HeldOutLoss(task=task, weights=weights, patients=held_out))
        if not judges:
            best, best_round = weights, number
            if not asked:
                break
        # Judging the last round shares a trip with training the next.
        totals = yield [*judges, *asked]
        if judges:
            losses.append(float(totals[0]["loss"] / totals[0]["count"]))
            if network.patience is None or losses[-1] == min(losses):
                best, best_round = weights, number
            if not asked or number - best_round == network.patience:
                break

        total = totals.pop()
        curve.append(float(total["loss"] / total["count"]))
        values = total["weights"].astype(np.float32, copy=False)
        for start in range(0, size, WIDE_SPAN) if total["reach"] > LARGEST_HALVED else ():
            span = {"wide": True, "start": start, "length": min(WIDE_SPAN, size - start)}
            wide = yield from ask(training.model_copy(update=span))
            values[start : start + WIDE_SPAN] = wide["weights"]
        scale = np.float32(task.patients / total["count"])
        in_blocks(partial(server.update, values, scale, training.sent), values)
        weights = (ArrayBundle({"values": values}),)
    return best, losses, best_round


class _Server:
    """The server optimiser. It leaves BatchNorm's statistics, which come last, as plain means."""

    def __init__(self, network: Network, trainable: int) -> None:
        self._rate = network.server_learning_rate
        self._trainable = trainable if network.server_optimiser == "adam" else 0
        self._adams: dict[int, ServerAdam] = {}

    def update(self, total: Floats, scale: np.float32, before: Floats | None, block: slice) -> None:
        """Turn a block of the sites' total into the next weights, in place."""
        values = total[block]
        values *= scale
        if before is None:
            return
        if (count := min(self._trainable, block.stop) - block.start) > 0:
            if block.start not in self._adams:
                self._adams[block.start] = ServerAdam(count, learning_rate=self._rate)
            values[:count] = self._adams[block.start].step(values[:count])
        values += before[block]
