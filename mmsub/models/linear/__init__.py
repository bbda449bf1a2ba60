"""A penalised multinomial model on a modality's compact features."""

import numpy as np
from pydantic import Field, PositiveFloat

from mmsub._util.arrays import Floats, Integers, row_by_row
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Kinds, Steps
from mmsub.federation.terms import Spec, Terms, modest
from mmsub.inputs import Inputs
from mmsub.learning.base import Model, Trained, is_built_in
from mmsub.learning.private_scaling import PrivateMoments
from mmsub.learning.scaling import prepare, scaling_specs
from mmsub.learning.training import Training
from mmsub.models.linear.private import (
    MOST_STEPS,
    PrivateGradient,
    own_pull,
    private_releases,
    private_specs,
    train_privately,
)
from mmsub.models.linear.solver import MOST_PENALTIES, LinearGradients, solve
from mmsub.privacy.accounting import Releases
from mmsub.study import Study

_STATISTICS_ROUNDS = 5


class Linear(Model):
    """Its `weights` are features by classes, with the intercept in the last row.

    Attributes:
        penalties: Candidates for the ridge penalty on the summed log-loss, per feature.
        private_steps: The most gradient steps under differential privacy. It takes up to eight.
    """

    cross_fitted = True
    is_linear = True

    penalties: tuple[PositiveFloat, ...] = Field(
        default=(0.03, 0.1, 0.3, 1, 3, 10), min_length=1, max_length=MOST_PENALTIES
    )
    max_rounds: int = Field(default=200, ge=1)
    private_steps: int = Field(default=25, ge=1)

    def train(self, modality: str, training: Training) -> Steps[Trained]:
        if training.noise:
            return train_privately(modality, training, steps=self._steps)
        return solve(modality, training, penalties=self.penalties, max_rounds=self.max_rounds)

    def logits(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Floats:
        weights = fitted["weights"]
        return row_by_row(self.represent(fitted, inputs, study), weights[:-1]) + weights[-1]

    def represent(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Floats:
        return prepare(fitted, inputs.features)

    def held_out_logits(
        self, held_out: ArrayBundle, inputs: Inputs, folds: Integers, study: Study
    ) -> Floats:
        if study.privacy.epsilon is not None:
            return self.logits(held_out, inputs, study)
        weights = held_out["weights"]
        by_fold = self.represent(held_out, inputs, study) @ weights[:, :-1] + weights[:, -1:]
        return by_fold[folds, np.arange(len(inputs))]

    def own_pull(self, held_out: ArrayBundle, inputs: Inputs, labels: Integers) -> Floats | float:
        return own_pull(held_out, inputs.features, labels) if "pull" in held_out else 0

    def questions(self) -> Kinds:
        return (*super().questions(), LinearGradients, PrivateMoments, PrivateGradient)

    def check_held_out(self, held_out: ArrayBundle, modality: str, terms: Terms) -> None:
        if not is_built_in(self):
            return
        if terms.private:
            terms.bundle(held_out, private_specs(held_out, modality, terms))
            return
        weights = Spec((terms.study.inner_folds, len(held_out["kept"]) + 1, terms.classes))
        specs = {"weights": weights, "log_prior": modest(terms.classes)}
        terms.bundle(held_out, scaling_specs(held_out, terms.width(modality)) | specs)

    def most_rounds(self) -> int:
        return _STATISTICS_ROUNDS + max(self.max_rounds, self._steps)

    def releases(self) -> Releases:
        return private_releases(self._steps)

    @property
    def _steps(self) -> int:
        return min(self.private_steps, MOST_STEPS)


PLUGIN = Linear
