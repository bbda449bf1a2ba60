"""Predicting from whichever modalities each patient has."""

from collections.abc import Sequence
from functools import cache
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from mmsub.assessment.calibration import contenders
from mmsub.assessment.distance import unusual
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataLike
from mmsub.data.loading import read_cohort
from mmsub.learning.outputs import Outputs, combination_names
from mmsub.trained.calls import Calls, make_calls
from mmsub.trained.model_folder import FusedModel, load_model

_DOUBTS = (
    "About as likely: {}.",
    "Never ruled out, because too few such patients had these modalities in training: {}.",
    "Not ruled out: {}.",
)


def predict(model: FusedModel | Path | str, data: DataLike) -> pd.DataFrame:
    """One row for each patient in the data file's files. Labels are not needed."""
    if not isinstance(model, FusedModel):
        model = load_model(model)
    cohort = model.screen(read_cohort(model.study, data, for_training=False))
    return prediction_table(model, cohort, model.outputs(cohort))


def prediction_table(model: FusedModel, cohort: Cohort, outputs: Outputs) -> pd.DataFrame:
    return calls_table(model, cohort, make_calls(model, outputs, unusual(model.references, cohort)))


def calls_table(model: FusedModel, cohort: Cohort, calls: Calls) -> pd.DataFrame:
    classes, modalities = np.array(model.study.classes, dtype=object), tuple(model.modalities)
    probabilities, usable, far = calls.probabilities, calls.combinations > 0, calls.unusual
    likeliest_first = np.argsort(-probabilities, axis=1, kind="stable")
    flagged = ["+".join(name for name in far if far[name][row]) for row in range(len(cohort))]
    names = {
        n: "+".join(combination_names(n, modalities)) for n in set(calls.combinations.tolist())
    }
    return pd.DataFrame(
        {
            "patient_id": [cohort.written_ids.get(p, p) for p in cohort.patients],
            "predicted": np.where(usable, classes[probabilities.argmax(axis=1)], ""),
            **{f"p_{name}": column for name, column in zip(classes, probabilities.T, strict=True)},
            "modalities": [names[combination] for combination in calls.combinations.tolist()],
            "prediction_set": [
                "|".join(classes[order[members[order]]])
                for members, order in zip(calls.sets, likeliest_first, strict=True)
            ],
            "uncertain": calls.uncertain,
            "unusual": flagged,
            "reason": [
                _reason(cohort, patient, usable=has_any)
                for patient, has_any in zip(cohort.patients, usable, strict=True)
            ],
            "why_uncertain": _doubts(model, calls, flagged),
        }
    )


def _doubts(model: FusedModel, calls: Calls, flagged: Sequence[str]) -> list[str]:
    """Each patient's causes of doubt, in sentences."""
    untested = calls.sets & (model.calibration.thresholds_for(calls.combinations) == 0)
    kinds = np.select([contenders(calls.probabilities), untested, calls.sets], [1, 2, 3])
    kinds[np.arange(len(kinds)), calls.probabilities.argmax(axis=1)] = 0

    @cache
    def words(of_classes: tuple[int, ...], far: str) -> str:
        sentences = [f"Unlike the training data: {far.replace('+', ', ')}."] if far else []
        for kind, sentence in enumerate(_DOUBTS, start=1):
            if names := list(compress(model.study.classes, (k == kind for k in of_classes))):
                sentences.append(sentence.format(", ".join(names)))
        return " ".join(sentences)

    return list(map(words, map(tuple, kinds.tolist()), flagged, strict=True))


def _reason(cohort: Cohort, patient: str, *, usable: bool) -> str:
    reasons = "; ".join(f"{name}: {why}" for name, why in cohort.reasons.get(patient, {}).items())
    return reasons or ("" if usable else "has none of the model's modalities")
