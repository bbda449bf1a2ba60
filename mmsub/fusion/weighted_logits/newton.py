"""Fitting the weighted-logits fusion by Newton's method, on totals of held-out patients."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Shapes, log_softmax
from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Question, Scope, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Spec, Terms
from mmsub.fusion.weighted_logits.terms import SHARED, Pairs, row_owners, starting_weights, terms
from mmsub.learning.base import check_models, held_out_at
from mmsub.learning.outputs import check_combinations, combination_members, combination_names
from mmsub.learning.training import Training
from mmsub.study import Study

MAX_ROUNDS = 40
# Newton's method converges quadratically, so the step after this decrement is as good as exact.
_TOLERANCE = 1e-2


class FusionGradients(Question):
    """Loss, gradient and Hessian for each combination, on the patients who have at least it."""

    held_out: dict[str, Attached]
    bias: bool
    pairs: Pairs
    combinations: tuple[int, ...]
    patients: tuple[int, ...]
    # Pairs of modalities that so few patients have that their products would describe those few.
    withheld: Pairs
    fusion: Attached

    def scopes(self) -> list[Scope]:
        return [
            Scope(combination_names(combination, tuple(self.held_out)), patients)
            for combination, patients in zip(self.combinations, self.patients, strict=True)
        ]

    def check(self, terms: Terms) -> None:
        fusion: Any = terms.study.fusion
        modalities = len(self.held_out)
        check_models(self.held_out, terms)
        check_combinations(self.combinations, modalities, terms)
        terms.require(len(self.pairs) == len(fusion.contrasts), "these contrasts")
        shape = (len(self.combinations), len(row_owners(modalities, self.pairs)), terms.classes)
        terms.bundle(self.fusion, {"weights": Spec(shape)})

    def shapes(self, study: Study) -> Shapes:
        count, size = len(self.combinations), self.fusion["weights"][0].size
        return {"loss": (count,), "gradient": (count, size), "hessian": (count, size, size)}

    def answer(self, site: Site) -> Arrays:
        held_out = held_out_at(site, self.held_out)
        values = terms(held_out.outputs, bias=self.bias, pairs=self.pairs)
        weights, combinations = self.fusion["weights"], np.array(self.combinations)
        count, rows, classes = weights.shape
        used = held_out.outputs.combinations & combinations[:, None] == combinations[:, None]
        # The shared weights see all that a patient has, and every combination sees the bias.
        modalities = len(self.held_out)
        sees = np.where(combinations == SHARED, -1, combinations | 1 << modalities)
        owners = row_owners(modalities, self.pairs)
        seen = combination_members(sees, modalities + 1)[:, owners]
        values = values * seen[:, None, :, None]

        log_probabilities = log_softmax(np.einsum("knrc,krc->knc", values, weights))
        probabilities = np.exp(log_probabilities) * used[..., None]
        targets = np.eye(classes)[held_out.labels] * used[..., None]
        expected = (values * probabilities[:, :, None]).reshape(count, -1, rows * classes)
        flat = values.reshape(expected.shape)
        same_class = np.tile(np.eye(classes), (rows, rows))
        released = np.ones((modalities + 1, modalities + 1))
        for first, second in self.withheld:
            released[first, second] = released[second, first] = 0
        of_weight = np.repeat(owners, classes)
        hessian = expected.mT @ flat * same_class - expected.mT @ expected
        return {
            "loss": -(log_probabilities * targets).sum(axis=(1, 2)),
            "gradient": np.einsum("knrc,knc->krc", values, probabilities - targets).reshape(
                count, -1
            ),
            "hessian": hessian * released[np.ix_(of_weight, of_weight)],
        }


def fit_exactly(
    held_out: Mapping[str, ArrayBundle],
    training: Training,
    *,
    bias: bool,
    pairs: Pairs,
    penalty: float,
    shrink: float,
) -> Steps[ArrayBundle]:
    """The shared weights are pulled to their start, and each combination's to the shared ones."""
    combinations = (
        SHARED,
        *(n for n in training.own_combinations() if _safe_beside_shared(n, training)),
    )
    patients = tuple(training.inventory.held_out_with(number) for number in combinations)
    start = starting_weights(training, SHARED, bias=bias, pairs=pairs)
    ridge = np.array([penalty] + [shrink] * (len(combinations) - 1))[:, None]
    best = trial = np.tile(start.ravel(), (len(combinations), 1))
    known: Arrays = {}
    step = np.ones((len(combinations), 1))

    def anchors(weights: Floats) -> Floats:
        return np.vstack([start.ravel(), np.tile(weights[0], (len(weights) - 1, 1))])

    for _ in range(MAX_ROUNDS):
        total = yield from ask(
            FusionGradients(
                held_out=dict(held_out),
                bias=bias,
                pairs=pairs,
                combinations=combinations,
                patients=patients,
                withheld=_rare_pairs(training),
                fusion=ArrayBundle({"weights": trial.reshape(-1, *start.shape)}),
            )
        )
        known = known or total
        anchor = anchors(trial)
        rise = total["loss"] - known["loss"]
        rise += (ridge * ((trial - anchor) ** 2 - (best - anchor) ** 2)).sum(axis=1) / 2
        taken = rise <= 1e-6
        for name, values in known.items():
            values[taken] = total[name][taken]
        best = np.where(taken[:, None], trial, best)
        step = np.where(taken[:, None], 1, step / 2)

        hessian = known["hessian"] + ridge[..., None] * np.eye(start.size)
        trial = best
        # The second pass aims each combination at where the first moved the shared weights.
        for _ in range(2):
            gradient = known["gradient"] + ridge * (best - anchors(trial))
            direction = np.linalg.solve(hessian, gradient[..., None])[..., 0]
            trial = best - step * direction
        if (np.vecdot(gradient, direction) < _TOLERANCE).all():
            weights, contrasts = np.split(trial.reshape(-1, *start.shape), [len(held_out) + 1], 1)
            return ArrayBundle(
                {"combinations": combinations, "weights": weights, "contrasts": contrasts},
                {"pairs": pairs},
            )
    raise MmsubError(f"The fusion did not converge in {MAX_ROUNDS} rounds. Raise fusion.penalty.")


def _rare_pairs(training: Training) -> Pairs:
    return tuple(
        (first, second)
        for first in range(len(training.modalities))
        for second in range(first)
        if training.inventory.held_out_with(1 << first | 1 << second)
        < training.study.privacy.min_patients
    )


def _safe_beside_shared(combination: int, training: Training) -> bool:
    """Subtracted from the shared gradient, each modality's row is that of its other patients."""
    inventory = training.inventory
    patients = inventory.held_out_with(combination)
    others = [
        inventory.held_out_with(1 << bit) - patients
        for bit in range(len(training.modalities))
        if combination >> bit & 1
    ]
    has_only_these = patients == inventory.held_out_combinations[combination]
    return not (has_only_these and any(0 < n < training.study.privacy.min_patients for n in others))
