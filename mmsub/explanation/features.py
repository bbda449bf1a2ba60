"""What each modality and each feature adds to a patient's logits."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmsub._util.arrays import Array, Floats, Integers
from mmsub._util.progress import progress
from mmsub.federation.bundle import ArrayBundle
from mmsub.fusion.weighted_logits import WeightedLogits
from mmsub.inputs import Inputs
from mmsub.learning.outputs import Outputs
from mmsub.modalities.cnv.genes import UNMEASURED
from mmsub.models.linear import Linear
from mmsub.trained.model_folder import FusedModel

_STEPS = (32, 128, 512)
_TOLERANCE_IN_LOGITS = 0.01
_VALUES_AT_ONCE = 1 << 22
BIAS, MISSING = "(bias)", "missing"
BASELINE, REST = "(baseline)", "(all other features)"
TOP_COLUMNS = ["modality", "class", "feature", "mean_attribution", "patients", "typical_value"]
# Each of 20,000 genes has an attribution, so only this many patients' are in memory at a time.
_PATIENTS_PER_BLOCK = 128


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


def _closed_form(fitted: ArrayBundle, inputs: Inputs, scores: Floats) -> Floats:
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


def fused_parts(model: FusedModel, outputs: Outputs) -> Floats:
    """Patients by modalities, and then the bias, by classes. They add up to calibrated logits."""
    fusion, calibration = model.study.fusion, model.calibration
    if isinstance(fusion, WeightedLogits):
        parts = fusion.parts(model.fusion, outputs)
    else:
        parts = _shapley_values(model, outputs)
    parts = parts * calibration.factors(outputs.combinations)[:, None, None]
    if calibration.offsets is not None:
        parts[:, -1] += calibration.offsets
    return parts


def parts_table(model: FusedModel, outputs: Outputs, ids: pd.Series) -> pd.DataFrame:
    """A patient's rows add up to logits whose softmax is the predicted probabilities."""
    parts = fused_parts(model, outputs)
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


def feature_tables(
    model: FusedModel, modality: str, inputs: Inputs, ids: Array, calls: Integers, *, top: int
) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    """`attributions` and `top_features`, given the ID and the call of each of `inputs`."""
    classes, tables, sums = model.study.classes, [], 0
    with progress(f"Explaining {modality}", len(inputs)) as advance:
        for start in range(0, len(inputs), _PATIENTS_PER_BLOCK):
            rows = np.arange(start, min(start + _PATIENTS_PER_BLOCK, len(inputs)))
            block = inputs.take(rows)
            found = attribute(model, modality, block)
            if found is None:
                return None
            table = _largest(
                model, found, _values(model, modality, block, found.names), ids[rows], top
            )
            table.insert(1, "modality", modality)
            tables.append(table)
            sums += np.einsum("nfc,nc->cf", found.values, np.eye(len(classes))[calls[rows]])
            advance(len(rows))
    assert found is not None
    means = []
    for call in np.unique(calls):
        own, summed = inputs.take(np.flatnonzero(calls == call)), np.array(sums)[call]
        order = np.argsort(-summed, kind="stable")[:top]
        names = [found.names[column] for column in order]
        typical = map(_typical, _values(model, modality, own, names).T)
        means += [
            (modality, classes[call], name, total / len(own), len(own), value)
            for name, total, value in zip(names, summed[order], typical, strict=True)
        ]
    return pd.concat(tables), pd.DataFrame(means, columns=TOP_COLUMNS)


def _values(model: FusedModel, modality: str, inputs: Inputs, names: list[str]) -> Array:
    """Patients by `names`: a category, or a number that is NaN where the value is missing."""
    section: Any = model.study.modalities[modality]
    if hasattr(section, "field_columns"):
        return np.array(
            [[own.get(name, np.nan) for name in names] for own in inputs.details], object
        )
    if "genes" in model.modalities[modality]:
        column_of = {gene: column for column, gene in enumerate(section.gene_symbols())}
        columns = np.array([column_of[name] for name in names])
        calls = np.array([own[columns] for own in inputs.details])
        return np.where(calls == UNMEASURED, np.nan, calls)
    column_of = {name: column for column, name in enumerate(inputs.feature_names)}
    return inputs.features[:, [column_of[name] for name in names]]


def _typical(values: Array) -> str | float:
    """The commonest category, or the mean number."""
    known = values[pd.notna(values)].tolist()
    if not known:
        return MISSING
    return (
        Counter(known).most_common(1)[0][0] if isinstance(known[0], str) else float(np.mean(known))
    )


def _largest(
    model: FusedModel, found: Attributions, own: Array, ids: Array, top: int
) -> pd.DataFrame:
    """Each patient's `top` features, then the sum of the rest, then the baseline."""
    order = np.argsort(-abs(found.values).max(axis=2), axis=1, kind="stable")[:, :top]
    values = np.take_along_axis(found.values, order[..., None], axis=1)
    extra = {BASELINE: np.tile(found.baseline, (len(ids), 1))}
    if len(found.names) > top:
        extra = {REST: found.values.sum(axis=1) - values.sum(axis=1), **extra}
    names = np.hstack([np.array(found.names, object)[order], np.tile([*extra], (len(ids), 1))])
    values = np.hstack([values, np.stack([*extra.values()], axis=1)])
    own = np.take_along_axis(own, order, axis=1).astype(object)
    own = np.hstack([np.where(pd.isna(own), MISSING, own), np.full((len(ids), len(extra)), "")])
    return pd.DataFrame(
        {
            "patient_id": np.repeat(ids, names.shape[1]),
            "feature": names.ravel(),
            **by_class(model, values.reshape(names.size, -1)),
            "value": own.ravel(),
        }
    )
