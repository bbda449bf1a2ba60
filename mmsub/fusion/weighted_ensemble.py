"""A weighted mean of the modalities' probabilities, with one weight for each modality."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from pydantic import PositiveFloat

from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.steps import Steps, ask
from mmsub.fusion import Fusion
from mmsub.fusion._ensemble import log_probabilities, mixture
from mmsub.fusion._floors import held_out_by_modality
from mmsub.outputs import Outputs, held_out_at
from mmsub.parcel import Parcel
from mmsub.probabilities import softmax
from mmsub.training import Training
from mmsub.types import Arrays, Floats, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study

_MAX_ROUNDS = 30
_TOLERANCE = 1e-4


class EnsembleGradients(Question):
    """The log-loss, its gradient in the log-weights, and the sum of the gradients' products."""

    held_out: dict[str, Attached]
    patients: int
    patients_with: dict[str, int]
    fusion: Attached

    def scopes(self) -> list[Scope]:
        parts = (Scope((name,), self.patients_with[name]) for name in self.held_out)
        return [Scope((), self.patients), *parts]

    def shapes(self, study: "Study") -> Shapes:
        count = len(self.held_out)
        return {"loss": (), "gradient": (count,), "information": (count, count)}

    def answer(self, site: "Site") -> Arrays:
        held_out, log_weights = held_out_at(site, self.held_out), self.fusion["log_weights"]
        outputs, rows = held_out.outputs, np.arange(len(held_out.labels))
        shares = softmax(np.where(outputs.present, log_weights, -np.inf))
        credits = softmax(log_probabilities(outputs)[rows, :, held_out.labels] + log_weights)
        gradients = shares - credits
        return {
            "loss": -mixture(outputs, log_weights)[rows, held_out.labels].sum(),
            "gradient": gradients.sum(axis=0),
            "information": gradients.T @ gradients,
        }


class WeightedEnsemble(Fusion):
    """The weights minimise the held-out log-loss. `penalty` pulls them towards equal ones."""

    penalty: PositiveFloat = 1

    def train(self, held_out: Mapping[str, Parcel], training: Training) -> Steps[Parcel]:
        patients_with = held_out_by_modality(training)
        best = step = np.zeros(len(held_out))
        lowest = np.inf
        for _ in range(_MAX_ROUNDS):
            trial = best - step
            total = yield from ask(
                EnsembleGradients(
                    held_out=dict(held_out),
                    patients=training.inventory.held_out_with(0),
                    patients_with=patients_with,
                    fusion=Parcel({"log_weights": trial}),
                )
            )
            loss = total["loss"] + self.penalty * trial @ trial / 2
            if loss >= lowest:
                step = step / 2
                continue
            best, lowest = trial, loss
            gradient = total["gradient"] + self.penalty * best
            step = np.linalg.solve(
                total["information"] + self.penalty * np.eye(len(best)), gradient
            )
            if gradient @ step < _TOLERANCE:
                break
        return Parcel({"log_weights": best})

    def logits(self, fitted: Parcel, outputs: Outputs, study: "Study") -> Floats:
        return mixture(outputs, fitted["log_weights"])

    def most_rounds(self) -> int:
        return _MAX_ROUNDS


PLUGIN = WeightedEnsemble
