"""Each modality's part in the fused logits."""

import math

import numpy as np
import pandas as pd

from mmsub.fusion.weighted_logits import WeightedLogits
from mmsub.model_folder import FusedModel
from mmsub.outputs import Outputs
from mmsub.types import Floats

BIAS = "(bias)"


def parts_table(model: FusedModel, outputs: Outputs, ids: pd.Series) -> pd.DataFrame:
    """A patient's rows add up to logits whose softmax is the predicted probabilities."""
    fusion = model.study.fusion
    if isinstance(fusion, WeightedLogits):
        parts = fusion.parts(model.fusion, outputs)
    else:
        parts = _shapley_values(model, outputs)
    parts = parts * model.calibration.factors(outputs.combinations)[:, None, None]
    rows, columns = np.nonzero(np.column_stack([outputs.present, outputs.present.any(axis=1)]))
    return pd.DataFrame(
        {
            "patient_id": ids.to_numpy()[rows],
            "modality": np.array([*outputs.modalities, BIAS])[columns],
            **by_class(model, parts[rows, columns]),
        }
    )


def by_class(model: FusedModel, logits: Floats) -> dict[str, Floats]:
    return dict(zip(logit_columns(model), logits.T, strict=True))


def logit_columns(model: FusedModel) -> list[str]:
    return [f"logit_{name}" for name in model.study.classes]


def _shapley_values(model: FusedModel, outputs: Outputs) -> Floats:
    """For a fusion that is no sum. With no modality, the logits are the classes' prior."""
    count = len(outputs.modalities)
    prior = outputs.log_priors.mean(axis=0)
    parts = np.zeros((len(outputs), count + 1, len(prior)))
    parts[:, -1] = prior - prior.mean()
    for combination in range(2**count):
        logits = model.logits(outputs.only(combination)).clip(-1e6)
        logits = np.where(np.isnan(logits), prior, logits)
        logits -= logits.mean(axis=1, keepdims=True)
        size = combination.bit_count()
        for bit in range(count):
            inside = combination >> bit & 1
            weight = 1 / (count * math.comb(count - 1, size - inside))
            parts[:, bit] += (weight if inside else -weight) * logits
    return parts
