"""Integrated Gradients, from the study's average patient to each patient."""

from typing import Any, NamedTuple

import numpy as np

from mmsub.inputs import Inputs
from mmsub.model_folder import FusedModel
from mmsub.models.linear import Linear
from mmsub.parcel import Parcel
from mmsub.types import Floats

_STEPS = (32, 128, 512)
_TOLERANCE_IN_LOGITS = 0.01
_VALUES_AT_ONCE = 1 << 22


class Attributions(NamedTuple):
    """`values` are patients by `names` by classes. With `baseline` they add up to the logits."""

    names: list[str]
    values: Floats
    baseline: Floats


def attribute(model: FusedModel, modality: str, inputs: Inputs) -> Attributions | None:
    """None for a model that does not take one row of numbers for each patient."""
    section: Any = model.study.modalities[modality]
    fitted = model.modalities[modality]
    if isinstance(section.model, Linear):
        names = [inputs.feature_names[column] for column in fitted["kept"]]
        scores = section.model.represent(fitted, inputs, model.study)
        found = Attributions(names, _closed_form(fitted, inputs, scores), fitted["weights"][-1])
    elif hasattr(section.model, "differentiable"):
        found = _integrated(*section.model.differentiable(fitted, inputs, model.study))
    else:
        return None
    if not hasattr(section, "field_columns"):
        return found
    # A field's indicators move together, so only their sum means anything.
    fields = {
        field: np.isin(found.names, inputs.feature_names[columns])
        for field, columns in section.field_columns().items()
    }
    return Attributions(list(fields), np.array([*fields.values()]) @ found.values, found.baseline)


def _closed_form(fitted: Parcel, inputs: Inputs, scores: Floats) -> Floats:
    """A missing value is filled from the patient's others, so its weight passes to those."""
    weights = np.tile(fitted["weights"][:-1], (len(inputs), 1, 1))
    missing = np.isnan(inputs.features[:, fitted["kept"]])
    if "precision" in fitted:
        for row in np.flatnonzero(missing.any(axis=1)):
            links = fitted["precision"][missing[row]]
            through = np.linalg.solve(links[:, missing[row]], weights[row, missing[row]])
            weights[row] -= links.T @ through
    return weights * np.where(missing, 0, scores)[..., None]


def _integrated(module: Any, scores: Any, names: list[str]) -> Attributions:
    """Takes more steps for the patients whose attributions do not yet add up."""
    import torch
    from captum.attr import IntegratedGradients

    with torch.no_grad():
        baseline = module(torch.zeros_like(scores[:1]))[0].numpy()
    values = np.zeros((*scores.shape, len(baseline)))
    for target in range(len(baseline)):
        pending = np.arange(len(scores))
        for steps in _STEPS:
            found, errors = IntegratedGradients(module).attribute(
                scores[pending],
                target=target,
                n_steps=steps,
                internal_batch_size=max(len(pending), min(_VALUES_AT_ONCE // len(names), 4096)),
                return_convergence_delta=True,
            )
            values[pending, :, target] = found.detach().numpy()
            pending = pending[errors.abs().numpy() > _TOLERANCE_IN_LOGITS]
            if not len(pending):
                break
    return Attributions(names, values, baseline)
