"""Cross-validation that repeats all of the federated training inside each fold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmsub.assessment.figures import site_accuracy, without_curves
from mmsub.assessment.result import ALL_NAME
from mmsub.cohort import Cohort
from mmsub.data import DataLike
from mmsub.federation.agreement import Roster
from mmsub.files import check_outputs, write_csv, write_json
from mmsub.folds import inner_folds
from mmsub.metrics import score
from mmsub.prediction import prediction_table
from mmsub.progress import progress
from mmsub.readers.cohort import read_cohort
from mmsub.report.privacy import deployment_needs
from mmsub.report.projection import logit_maps
from mmsub.report.study import write_report
from mmsub.study import StudyLike, load_study
from mmsub_server.stages import Outcome
from mmsub_simulation.fold_training import train_folds
from mmsub_simulation.hospitals import POOLED, open_gates
from mmsub_simulation.outer_folds import FoldsBy, outer_folds
from mmsub_simulation.site_reports import SITES, write_site_reports
from mmsub_simulation.tested import Tested

OUTPUTS = ("predictions.csv", "metrics.json", "report.html", SITES)


@dataclass(frozen=True)
class Evaluation:
    """The content of `predictions.csv` and of `metrics.json`."""

    predictions: pd.DataFrame
    metrics: dict[str, Any]


def evaluate(
    study: StudyLike,
    data: DataLike,
    out: Path | str | None = None,
    *,
    folds: int = 10,
    by: FoldsBy = "patient",
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    alone: bool = False,
    overwrite: bool = False,
) -> Evaluation:
    """Predict each patient with a model trained without that patient, or without their site.

    `seed` replaces the study's, and draws both the outer and the inner folds. With `alone`, each
    hospital's report in `out` also compares with training alone.
    """
    study = load_study(study, {**(overrides or {}), **({} if seed is None else {"seed": seed})})
    if out is not None:
        check_outputs((Path(out) / name for name in OUTPUTS), overwrite=overwrite)
    cohort = read_cohort(study, data, for_training=True)
    fold_of = outer_folds(cohort, folds=folds, by=by, seed=study.seed)
    tested, tables, first = Tested(study, cohort), [], None
    with progress("Evaluating folds", int(fold_of.max()) + 1) as advance:
        for fold, outcome in enumerate(train_folds(study, cohort, fold_of)):
            rows, patients = np.flatnonzero(fold_of == fold), cohort.select(fold_of == fold)
            outputs = outcome.model.outputs(patients)
            tested.add(outcome, rows, outputs)
            tables.append(prediction_table(outcome.model, patients, outputs).set_index(rows))
            first = first or outcome
            advance()
    assert first is not None

    predictions = pd.concat(tables).sort_index().reset_index(drop=True)
    predictions = predictions.assign(
        site=cohort.sites or POOLED, fold=fold_of, label=np.array(study.classes)[cohort.labels]
    )
    figures = tested.figures()
    metrics = {
        "study": study.name,
        "folds": len(tables),
        "by": by,
        "seed": study.seed,
        "privacy": study.privacy.model_dump(),
        "fusion": score(cohort.labels, tested.fused, study.classes),
        "modalities": {
            name: score(cohort.labels, probabilities, study.classes)
            for name, probabilities in tested.own_models()
        },
        "sets": figures[ALL_NAME]["sets"],
        "combinations": {name: without_curves(found) for name, found in figures.items()},
    }
    evaluation = Evaluation(predictions, metrics)
    if out is not None:
        write_csv(Path(out) / "predictions.csv", predictions)
        write_json(Path(out) / "metrics.json", metrics)
        _write_report(Path(out) / "report.html", evaluation, first, cohort, tested)
        # A site that is held out whole has nobody to train on, so alone it uses its inner folds.
        own_folds = fold_of if by == "patient" else inner_folds(cohort.patients, study)
        write_site_reports(
            Path(out),
            first,
            cohort,
            tested.fused,
            alone_folds=own_folds if alone else None,
            cross_validated=True,
        )
    return evaluation


def _write_report(
    path: Path, evaluation: Evaluation, first: Outcome, cohort: Cohort, tested: Tested
) -> None:
    """The counts and figures are the whole cohort's, and the model is the first fold's."""
    figures, study = tested.figures(), first.training.study
    figures[ALL_NAME] |= evaluation.metrics["fusion"]
    called = evaluation.predictions.query("predicted != ''")
    by_site = (called.predicted == called.label).groupby(called.site)
    sites = {name: site_accuracy(right.sum(), len(right)) for name, right in by_site}
    roster, classes = Roster(open_gates(study, cohort)[0].agreement), len(study.classes)
    everyone = np.bincount(cohort.labels, minlength=classes)
    whole_cohort = {
        "sites": {name: card.modalities for name, card in roster.cards.items()},
        "patients": dict(zip(study.classes, everyone, strict=True)),
    }
    counts = {
        name: np.bincount(cohort.labels[rows], minlength=classes)
        for name, rows in cohort.rows.items()
    }
    write_report(
        path,
        first.model,
        first.record | whole_cohort,
        counts,
        replace(first.assessment, figures=figures, sites=sites),
        needs=deployment_needs(study, roster),
        maps=logit_maps(tested.outputs, tested.fused, cohort.labels),
        evaluation=evaluation.metrics,
    )
