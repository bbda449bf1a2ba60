"""Cross-validation that repeats all of the federated training inside each fold."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmsub.cohort import Cohort
from mmsub.data import DataLike
from mmsub.files import check_outputs, write_csv, write_json
from mmsub.metrics import score
from mmsub.prediction import prediction_table
from mmsub.probabilities import softmax
from mmsub.progress import progress
from mmsub.readers.cohort import read_cohort
from mmsub.study import Study, StudyLike, load_study
from mmsub.types import Floats, Mask
from mmsub_server.stages import train
from mmsub_simulation.hospitals import POOLED, federate, open_gates
from mmsub_simulation.outer_folds import FoldsBy, outer_folds

OUTPUTS = ("predictions.csv", "metrics.json")


@dataclass(frozen=True)
class Evaluation:
    """The content of `predictions.csv` and of `metrics.json`."""

    predictions: pd.DataFrame
    metrics: dict[str, Any]


@dataclass(frozen=True)
class _Fold:
    """One fold's test patients. `probabilities` is NaN for those who lack the modality."""

    table: pd.DataFrame
    probabilities: Mapping[str, Floats]


def evaluate(
    study: StudyLike,
    data: DataLike,
    out: Path | str | None = None,
    *,
    folds: int = 10,
    by: FoldsBy = "patient",
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Predict each patient with a model trained without that patient, or without their site.

    `seed` replaces the study's, and draws both the outer and the inner folds.
    """
    study = load_study(study, {**(overrides or {}), **({} if seed is None else {"seed": seed})})
    if out is not None:
        check_outputs((Path(out) / name for name in OUTPUTS), overwrite=overwrite)
    cohort = read_cohort(study, data, for_training=True)
    fold_of = outer_folds(cohort, folds=folds, by=by, seed=study.seed)
    tests = [fold_of == fold for fold in range(fold_of.max() + 1)]
    results = []
    with progress("Evaluating folds", len(tests)) as advance:
        for test in tests:
            results.append(_run_fold(study, cohort, test))
            advance()

    order = np.argsort(np.concatenate([np.flatnonzero(test) for test in tests]))
    predictions = pd.concat([result.table for result in results], ignore_index=True).iloc[order]
    predictions = predictions.reset_index(drop=True).assign(
        site=cohort.sites or POOLED, fold=fold_of, label=np.array(study.classes)[cohort.labels]
    )
    alone = {
        name: np.vstack([result.probabilities[name] for result in results])[order]
        for name, inputs in cohort.inputs.items()
        if len(inputs)
    }
    fused = predictions[[f"p_{name}" for name in study.classes]].to_numpy()
    metrics = {
        "study": study.name,
        "folds": len(tests),
        "by": by,
        "seed": study.seed,
        "privacy": study.privacy.model_dump(),
        "fusion": score(cohort.labels, fused, study.classes),
        "modalities": {name: score(cohort.labels, p, study.classes) for name, p in alone.items()},
    }
    if out is not None:
        write_csv(Path(out) / "predictions.csv", predictions)
        write_json(Path(out) / "metrics.json", metrics)
    return Evaluation(predictions, metrics)


def _run_fold(study: Study, cohort: Cohort, test: Mask) -> _Fold:
    model = federate(open_gates(study, cohort.select(~test)), train).model
    tested = cohort.select(test)
    outputs = model.outputs(tested)
    alone = np.where(outputs.present[..., None], softmax(outputs.logits), np.nan)
    probabilities = {name: np.full_like(alone[:, 0], np.nan) for name in cohort.inputs}
    probabilities |= {name: alone[:, column] for column, name in enumerate(outputs.modalities)}
    return _Fold(prediction_table(model, tested, outputs), probabilities)
