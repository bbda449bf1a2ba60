"""Predicting from whichever modalities each patient has."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.assessment.calibration import contenders
from mmsub.assessment.distance import unusual
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataLike
from mmsub.data.loading import read_cohort
from mmsub.learning.outputs import Outputs, combination_names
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
