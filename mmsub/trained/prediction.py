"""Predicting from whichever modalities each patient has."""

from pathlib import Path

import numpy as np
import pandas as pd

from mmsub.assessment.distance import unusual
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataLike
from mmsub.data.loading import read_cohort
from mmsub.learning.outputs import Outputs, combination_names
from mmsub.trained.model_folder import FusedModel, load_model


def predict(model: FusedModel | Path | str, data: DataLike) -> pd.DataFrame:
    """One row for each patient in the data file's files. Labels are not needed."""
    if not isinstance(model, FusedModel):
        model = load_model(model)
    cohort = read_cohort(model.study, data, for_training=False)
    return prediction_table(model, cohort, model.outputs(cohort))


def prediction_table(model: FusedModel, cohort: Cohort, outputs: Outputs) -> pd.DataFrame:
    classes = np.array(model.study.classes, dtype=object)
    usable = outputs.combinations > 0
    logits = model.logits(outputs)
    probabilities = model.calibration.probabilities(logits, outputs.combinations)
    sets = model.calibration.sets(logits, outputs.combinations) & usable[:, None]
    likeliest_first = np.argsort(-probabilities, axis=1, kind="stable")
    far = unusual(model.references, cohort)
    return pd.DataFrame(
        {
            "patient_id": [cohort.written_ids.get(p, p) for p in cohort.patients],
            "predicted": np.where(usable, classes[probabilities.argmax(axis=1)], ""),
            **{f"p_{name}": column for name, column in zip(classes, probabilities.T, strict=True)},
            "modalities": [
                "+".join(combination_names(combination, outputs.modalities))
                for combination in outputs.combinations
            ],
            "prediction_set": [
                "|".join(classes[order[members[order]]])
                for members, order in zip(sets, likeliest_first, strict=True)
            ],
            "uncertain": sets.sum(axis=1) > 1,
            "unusual": ["+".join(n for n in far if far[n][row]) for row in range(len(cohort))],
            "reason": [
                _reason(cohort, patient, usable=has_any)
                for patient, has_any in zip(cohort.patients, usable, strict=True)
            ],
        }
    )


def _reason(cohort: Cohort, patient: str, *, usable: bool) -> str:
    reasons = "; ".join(f"{name}: {why}" for name, why in cohort.reasons.get(patient, {}).items())
    return reasons or ("" if usable else "has none of the model's modalities")
