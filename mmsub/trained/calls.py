"""A model's calls, as arrays. A coordinator and a site need these, but not pandas."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.assessment.calibration import contenders
from mmsub.learning.outputs import Outputs
from mmsub.trained.model_folder import FusedModel


class Calls(NamedTuple):
    """What a model says of each patient. Probabilities are NaN for one with no modality.

    Attributes:
        unusual: For each modality, whose input is far from the training data.
    """

    probabilities: Floats
    sets: Mask
    combinations: Integers
    unusual: dict[str, Mask]

    @property
    def uncertain(self) -> Mask:
        open_classes = (self.sets | contenders(self.probabilities)).sum(axis=1)
        return np.any([open_classes > 1, *self.unusual.values()], axis=0)


def make_calls(model: FusedModel, outputs: Outputs, far: Mapping[str, Mask]) -> Calls:
    """`far` is from `unusual`. It counts only for the modalities that `outputs` shows."""
    found = (model.logits(outputs), outputs.combinations)
    shown = dict(zip(outputs.modalities, outputs.present.T, strict=True))
    return Calls(
        model.calibration.probabilities(*found),
        model.calibration.sets(*found) & (outputs.combinations > 0)[:, None],
        outputs.combinations,
        {name: flags & shown[name] for name, flags in far.items()},
    )


def probabilities_without(model: FusedModel, outputs: Outputs) -> dict[str, Floats]:
    """For each modality, the probabilities with it hidden. NaN for those who never had it."""
    everything = 2 ** len(outputs.modalities) - 1
    return {
        name: np.where(
            has[:, None], model.probabilities(outputs.only(everything ^ 1 << bit)), np.nan
        )
        for bit, (name, has) in enumerate(zip(outputs.modalities, outputs.present.T, strict=True))
    }
