"""The paper's equation 1: a weight for each modality and class, and a bias for each class."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field, PositiveFloat

from mmsub._util.arrays import Floats
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Kinds, Steps
from mmsub.federation.terms import Terms, indices, modest
from mmsub.fusion.weighted_logits.newton import MAX_ROUNDS, FusionGradients, fit_exactly
from mmsub.fusion.weighted_logits.private import (
    PRIVATE_RELEASES,
    PrivateFusionGradient,
    fit_privately,
    start_weight,
)
from mmsub.fusion.weighted_logits.terms import row_owners, terms
from mmsub.learning.base import Fusion, is_built_in
from mmsub.learning.base import check_models as check_models
from mmsub.learning.outputs import Outputs
from mmsub.learning.training import Training
from mmsub.privacy.accounting import Releases
from mmsub.settings import unknown_name
from mmsub.study import Study


class WeightedLogits(Fusion):
    """It keeps `weights` for each of `combinations`: modalities and then the bias, by classes.

    The first are shared, and serve any combination that has none of its own.

    Attributes:
        contrasts: Pairs of classes that are hard to tell apart. Each modality's difference between
            the two gets weights of its own, beyond equation 1.
        penalty: The pull of the shared weights towards equal ones.
        shrink: The pull of each combination's weights towards the shared ones.
    """

    bias: bool = True
    contrasts: tuple[tuple[str, str], ...] = Field(default=(), max_length=16)
    penalty: PositiveFloat = 2
    shrink: PositiveFloat = 10

    def train(self, held_out: Mapping[str, ArrayBundle], training: Training) -> Steps[ArrayBundle]:
        if training.noise:
            return fit_privately(held_out, training, bias=self.bias)
        position = training.study.classes.index
        pairs = tuple((position(first), position(second)) for first, second in self.contrasts)
        return fit_exactly(
            held_out,
            training,
            bias=self.bias,
            pairs=pairs,
            penalty=self.penalty,
            shrink=self.shrink,
        )

    def logits(self, fitted: ArrayBundle, outputs: Outputs, study: Study) -> Floats:
        return self.parts(fitted, outputs).sum(axis=1)

    def parts(self, fitted: ArrayBundle, outputs: Outputs) -> Floats:
        """What each modality, and then the bias, adds to each patient's fused logits."""
        # With no match, argmax gives the first: the shared weights.
        own = (outputs.combinations[:, None] == fitted["combinations"]).argmax(axis=1)
        weights = np.concatenate([fitted["weights"], fitted["contrasts"]], axis=1)
        pairs, modalities = fitted.meta["pairs"], len(outputs.modalities)
        by_owner = np.eye(modalities + 1)[:, row_owners(modalities, pairs)]
        return by_owner @ (weights[own] * terms(outputs, bias=self.bias, pairs=pairs))

    def fold_in(
        self, other: Fusion, fitted: ArrayBundle, models: Mapping[str, ArrayBundle], kept: list[str]
    ) -> tuple[dict[str, ArrayBundle], Floats] | None:
        """Left in the fusion, the prior's weights would multiply the noise, class by class."""
        if not (self.bias and isinstance(other, WeightedLogits) and other.bias):
            return None
        names, starts = tuple(models), {}
        for name in kept:
            model, column = models[name], names.index(name)
            # The fusion is linear, so each row of weights passes through it as logits would.
            logits = np.zeros((len(model["weights"]), len(names), len(model["log_prior"])))
            logits[:, column] = model["weights"]
            logits[-1, column] -= model["log_prior"]
            present = np.tile(np.isin(names, kept), (len(logits), 1))
            parts = other.parts(fitted, Outputs(names, present, logits, 0 * logits[0], {}))
            weights = parts[:, column] / start_weight(len(kept))
            weights[-1] += model["log_prior"]
            starts[name] = ArrayBundle({**model.arrays, "weights": weights}, model.meta)
        return starts, parts[0, -1]

    def check(self, classes: Sequence[str]) -> None:
        for name in (name for pair in self.contrasts for name in pair):
            if name not in classes:
                raise ValueError(f"fusion.contrasts: {unknown_name('class', name, list(classes))}")

    def questions(self) -> Kinds:
        return (FusionGradients, PrivateFusionGradient)

    def check_fitted(self, fitted: ArrayBundle, modalities: int, terms: Terms) -> None:
        if not is_built_in(self):
            return
        position, contrasts = terms.study.classes.index, () if terms.private else self.contrasts
        combinations = indices(fitted["combinations"], below=2**modalities)
        (count,) = combinations.shape
        specs = {
            "combinations": combinations,
            "weights": modest(count, modalities + 1, terms.classes),
            "contrasts": modest(count, modalities * len(contrasts), terms.classes),
        }
        terms.bundle(fitted, specs, {"pairs": [list(map(position, pair)) for pair in contrasts]})

    def most_rounds(self) -> int:
        return MAX_ROUNDS

    def releases(self) -> Releases:
        return PRIVATE_RELEASES


PLUGIN = WeightedLogits
