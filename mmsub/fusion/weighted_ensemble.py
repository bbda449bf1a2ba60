"""A weighted mean of the modalities' probabilities, with one weight for each modality."""

import itertools
from collections.abc import Mapping
from functools import reduce
from operator import or_

import numpy as np
from pydantic import PositiveFloat

from mmsub._util.arrays import Arrays, Floats, Shapes, softmax
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Kinds, Question, Scope, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Spec, Terms
from mmsub.fusion._ensemble import log_probabilities, mixture
from mmsub.learning.base import Fusion, check_models, held_out_at
from mmsub.learning.outputs import Outputs, combination_names
from mmsub.learning.training import Training
from mmsub.study import Study

_MAX_ROUNDS = 30
_TOLERANCE = 1e-5
# About what one patient adds to the curvature in a log-weight.
_CURVATURE = 0.05


class EnsembleGradients(Question):
    """The log-loss and its gradient in the log-weights.

    Only patients with two modalities move a weight, so the floors apply to `pairs`. A modality
    that is in none of them counts as absent.
    """

    held_out: dict[str, Attached]
    pairs: dict[int, int]
    fusion: Attached

    def scopes(self) -> list[Scope]:
        names = tuple(self.held_out)
        return [Scope(combination_names(pair, names), count) for pair, count in self.pairs.items()]

    def check(self, terms: Terms) -> None:
        check_models(self.held_out, terms)
        terms.bundle(self.fusion, {"log_weights": Spec((len(self.held_out),))})

    def shapes(self, study: Study) -> Shapes:
        return {"loss": (), "gradient": (len(self.held_out),)}

    def answer(self, site: Site) -> Arrays:
        held_out, log_weights = held_out_at(site, self.held_out), self.fusion["log_weights"]
        outputs = held_out.outputs.only(reduce(or_, self.pairs))
        used = outputs.present.sum(axis=1) > 1
        outputs, labels, rows = outputs.take(used), held_out.labels[used], np.arange(used.sum())
        shares = softmax(np.where(outputs.present, log_weights, -np.inf))
        credits = softmax(log_probabilities(outputs)[rows, :, labels] + log_weights)
        return {
            "loss": -mixture(outputs, log_weights)[rows, labels].sum(),
            "gradient": (shares - credits).sum(axis=0),
        }


class WeightedEnsemble(Fusion):
    """The weights minimise the held-out log-loss. `penalty` pulls them towards equal ones."""

    penalty: PositiveFloat = 1

    def train(self, held_out: Mapping[str, ArrayBundle], training: Training) -> Steps[ArrayBundle]:
        """By BFGS, because second derivatives would single out every pair of modalities."""
        bits = itertools.combinations(range(len(held_out)), 2)
        pairs = {
            pair: training.inventory.held_out_with(pair)
            for pair in (1 << first | 1 << second for first, second in bits)
            if training.may_single_out(pair)
        }
        best: Floats = np.zeros(len(held_out))
        step = gradient = best
        hessian = np.eye(len(best)) * (self.penalty + _CURVATURE * max(pairs.values(), default=0))
        lowest = np.inf
        for _ in range(_MAX_ROUNDS if pairs else 0):
            trial = best + step
            fusion = ArrayBundle({"log_weights": trial})
            total = yield from ask(
                EnsembleGradients(held_out=dict(held_out), pairs=pairs, fusion=fusion)
            )
            loss = float(total["loss"] + self.penalty * trial @ trial / 2)
            if loss >= lowest:
                step = step / 2
                continue
            change = total["gradient"] + self.penalty * trial - gradient
            if change @ step > 0:
                expected = hessian @ step
                hessian += np.outer(change, change) / (change @ step)
                hessian -= np.outer(expected, expected) / (expected @ step)
            best, lowest, gradient = trial, loss, gradient + change
            step = -np.linalg.solve(hessian, gradient)
            if -gradient @ step < _TOLERANCE:
                break
        return ArrayBundle({"log_weights": best})

    def logits(self, fitted: ArrayBundle, outputs: Outputs, study: Study) -> Floats:
        return mixture(outputs, fitted["log_weights"])

    def questions(self) -> Kinds:
        return (EnsembleGradients,)

    def most_rounds(self) -> int:
        return _MAX_ROUNDS


PLUGIN = WeightedEnsemble
