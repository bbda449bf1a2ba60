"""Attributions as tables: for each patient, and over the cohort."""

import numpy as np
import pandas as pd

from mmsub.explanation._gradients import Attributions, attribute
from mmsub.explanation._parts import by_class
from mmsub.inputs import Inputs
from mmsub.model_folder import FusedModel
from mmsub.progress import progress
from mmsub.types import Array, Integers

BASELINE, REST = "(baseline)", "(all other features)"
TOP_COLUMNS = ["modality", "class", "feature", "mean_attribution", "patients"]
# Each of 20,000 genes has an attribution, so only this many patients' are in memory at a time.
_PATIENTS_PER_BLOCK = 128


def feature_tables(
    model: FusedModel, modality: str, inputs: Inputs, ids: Array, calls: Integers, *, top: int
) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    """`attributions` and `top_features`, given the ID and the call of each of `inputs`."""
    classes, tables, sums = model.study.classes, [], 0
    with progress(f"Explaining {modality}", len(inputs)) as advance:
        for start in range(0, len(inputs), _PATIENTS_PER_BLOCK):
            rows = np.arange(start, min(start + _PATIENTS_PER_BLOCK, len(inputs)))
            found = attribute(model, modality, inputs.take(rows))
            if found is None:
                return None
            table = _largest(model, found, ids[rows], top)
            table.insert(1, "modality", modality)
            tables.append(table)
            sums += np.einsum("nfc,nc->cf", found.values, np.eye(len(classes))[calls[rows]])
            advance(len(rows))
    assert found is not None
    means = [
        (modality, name, found.names[column], summed[column] / patients, patients)
        for name, summed, patients in zip(classes, np.array(sums), np.bincount(calls), strict=False)
        if patients
        for column in np.argsort(-summed, kind="stable")[:top]
    ]
    return pd.concat(tables), pd.DataFrame(means, columns=TOP_COLUMNS)


def _largest(model: FusedModel, found: Attributions, ids: Array, top: int) -> pd.DataFrame:
    """Each patient's `top` features, then the sum of the rest, then the baseline."""
    order = np.argsort(-abs(found.values).max(axis=2), axis=1, kind="stable")[:, :top]
    values = np.take_along_axis(found.values, order[..., None], axis=1)
    extra = {BASELINE: np.tile(found.baseline, (len(ids), 1))}
    if len(found.names) > top:
        extra = {REST: found.values.sum(axis=1) - values.sum(axis=1), **extra}
    names = np.hstack([np.array(found.names, object)[order], np.tile([*extra], (len(ids), 1))])
    values = np.hstack([values, np.stack([*extra.values()], axis=1)])
    return pd.DataFrame(
        {
            "patient_id": np.repeat(ids, names.shape[1]),
            "feature": names.ravel(),
            **by_class(model, values.reshape(names.size, -1)),
        }
    )
