"""Cross-validation that repeats all of the federated training inside each fold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed

from mmsub._util.arrays import Floats, Integers, Mask, softmax
from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, write_csv, write_json
from mmsub._util.progress import progress
from mmsub.assessment.calibration import ALL_NAME, name_of
from mmsub.assessment.distance import unusual
from mmsub.assessment.histograms import set_counts, sets_of, without_curves
from mmsub.assessment.metrics import confident_accuracy, losses, score, score_with_curves
from mmsub.assessment.scoring import assessed_combinations, seen_with
from mmsub.assessment.subgroups import groupings, subgroup_figures
from mmsub.assessment.survival import survival_by_call
from mmsub.data.characteristics import Characteristics, read_characteristics
from mmsub.data.cohort import Cohort, inner_folds
from mmsub.data.data_file import DataLike, load_data
from mmsub.data.loading import read_cohort
from mmsub.federation.agreement import Roster
from mmsub.jobs.train.checks import note_left_out
from mmsub.jobs.train.prior import Prior, load_prior
from mmsub.jobs.train.stages import Outcome, train
from mmsub.learning.outputs import Outputs, combination_names, combination_numbers
from mmsub.report.charts import logit_maps
from mmsub.report.privacy import deployment_needs
from mmsub.report.study import write_report
from mmsub.study import Study, StudyLike, load_study
from mmsub.trained.calls import make_calls, probabilities_without
from mmsub.trained.prediction import prediction_table
from mmsub_simulation.hospitals import POOLED, federate, open_gates
from mmsub_simulation.outer_folds import FoldsBy, outer_folds
from mmsub_simulation.site_reports import SITES, write_site_reports

# A fold's time grows with its sites, and with fewer a worker takes longer to start than it saves.
_SITES_PER_WORKER = 6
OUTPUTS = ("predictions.csv", "metrics.json", "report.html", SITES)


class Tested:
    """Probabilities are NaN for a patient who lacks the modalities, or whose fold's model does.

    Attributes:
        outputs: Of each modality's own model.
        probabilities: Of the fused model, by the name of the combination that it was shown.
        without: The same, by the modality that was hidden from it.
    """

    def __init__(self, study: Study, cohort: Cohort) -> None:
        self._study, self._labels = study, cohort.labels
        held = tuple(name for name in study.modalities if len(cohort.inputs.get(name, ())))
        shape = (len(cohort), len(held), len(study.classes))
        self.outputs = Outputs(held, np.zeros(shape[:2], bool), np.zeros(shape), np.empty(0), {})
        self.probabilities: dict[str, Floats] = {}
        self.without = {name: np.full((len(cohort), shape[2]), np.nan) for name in held}
        self._sets: dict[str, Mask] = {}
        self._uncertain: dict[str, Mask] = {}
        self._combinations: dict[str, tuple[str, ...]] = {}

    @property
    def fused(self) -> Floats:
        return self.probabilities[ALL_NAME]

    def add(
        self, outcome: Outcome, rows: Integers, outputs: Outputs, far: Mapping[str, Mask]
    ) -> None:
        """One fold. The first decides which combinations get figures."""
        for column, name in enumerate(outputs.modalities):
            own = self.outputs.modalities.index(name)
            self.outputs.present[rows, own] = outputs.present[:, column]
            self.outputs.logits[rows, own] = outputs.logits[:, column]
        if not self._combinations:
            self._choose_combinations(outcome)
        model = outcome.model
        for name, probabilities in probabilities_without(model, outputs).items():
            self.without[name][rows] = probabilities
        for name, members in self._combinations.items():
            if set(members) <= set(outputs.modalities):
                number = int(combination_numbers(np.isin(outputs.modalities, members)))
                own_rows, seen = seen_with(outputs, number)
                calls = make_calls(model, seen, {n: flags[own_rows] for n, flags in far.items()})
                self.probabilities[name][rows[own_rows]] = calls.probabilities
                self._sets[name][rows[own_rows]] = calls.sets
                self._uncertain[name][rows[own_rows]] = calls.uncertain

    def own_models(self) -> Iterator[tuple[str, Floats]]:
        found = np.where(self.outputs.present[..., None], softmax(self.outputs.logits), np.nan)
        return zip(self.outputs.modalities, found.swapaxes(0, 1), strict=True)

    def figures(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name, probabilities in self.probabilities.items():
            if (known := ~np.isnan(probabilities).any(axis=1)).any():
                labels, classes = self._labels[known], self._study.classes
                counts = set_counts(labels, self._sets[name][known], self._uncertain[name][known])
                found[name] = score_with_curves(labels, probabilities[known], classes) | {
                    "confident_accuracy": confident_accuracy(labels, probabilities[known]),
                    "sets": sets_of(counts, classes),
                }
        return found

    def by_group(
        self, about: Characteristics, patients: Sequence[str], modalities: Sequence[str]
    ) -> dict[str, Any]:
        """`subgroups` and `survival`, among the patients who got a call."""
        known, classes = ~np.isnan(self.fused[:, 0]), self._study.classes
        patients, modalities = [*compress(patients, known)], [*compress(modalities, known)]
        labels, probabilities = self._labels[known], self.fused[known]
        sets, uncertain = self._sets[ALL_NAME][known], self._uncertain[ALL_NAME][known]
        ways = groupings(about, patients, modalities)
        return {
            "subgroups": subgroup_figures(ways, labels, probabilities, sets, uncertain, classes),
            "survival": survival_by_call(about, patients, probabilities.argmax(axis=1), classes),
        }

    def _choose_combinations(self, outcome: Outcome) -> None:
        modalities, shape = outcome.training.modalities, self.outputs.logits[:, 0].shape
        for number in assessed_combinations(outcome.training):
            name = name_of(number, modalities)
            self._combinations[name] = combination_names(number, modalities)
            self.probabilities[name] = np.full(shape, np.nan)
            self._sets[name] = np.zeros(shape, bool)
            self._uncertain[name] = np.zeros(len(self._labels), bool)


def train_folds(
    study: Study, cohort: Cohort, fold_of: Integers, prior: Prior | None = None
) -> Iterator[Outcome]:
    """In the order of the folds, each trained without that fold's patients."""
    folds = int(fold_of.max()) + 1
    workers = min(folds, cpu_count(), len(set(cohort.sites or ())) // _SITES_PER_WORKER)
    # A network uses every core by itself, and may need most of the memory.
    if study.uses_networks:
        workers = 1
    return Parallel(max(workers, 1), return_as="generator", max_nbytes=None)(
        delayed(_train)(study, cohort.select(fold_of != fold), fold, prior) for fold in range(folds)
    )


def _train(study: Study, cohort: Cohort, fold: int, prior: Prior | None) -> Outcome:
    try:
        return federate(open_gates(study, cohort, prior=prior), partial(train, prior=prior))
    except MmsubError as error:
        raise MmsubError(
            f"With the patients of fold {fold} held out, training stops. If mmsub simulate works, "
            f"use more folds, or folds by patient.\n{error}"
        ) from None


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
    prior: Path | str | None = None,
    alone: bool = False,
    overwrite: bool = False,
) -> Evaluation:
    """Predict each patient with a model trained without that patient, or without their site.

    `seed` replaces the study's, and draws both the outer and the inner folds. With `alone`, each
    hospital's report in `out` also compares with training alone. Every fold starts from the model
    `prior`, which must not have seen any of these patients.
    """
    study = load_study(study, {**(overrides or {}), **({} if seed is None else {"seed": seed})})
    if out is not None:
        check_outputs((Path(out) / name for name in OUTPUTS), overwrite=overwrite)
    start = None if prior is None else load_prior(prior, study)
    data = load_data(data, study)
    cohort = read_cohort(study, data, for_training=True)
    about = read_characteristics(data, cohort.patients)
    fold_of = outer_folds(cohort, folds=folds, by=by, seed=study.seed)
    tested, tables, first = Tested(study, cohort), [], None
    note_left_out(study, tested.outputs.modalities)
    with progress("Evaluating folds", int(fold_of.max()) + 1) as advance:
        for fold, outcome in enumerate(train_folds(study, cohort, fold_of, start)):
            rows, patients = np.flatnonzero(fold_of == fold), cohort.select(fold_of == fold)
            patients = outcome.model.screen(patients, refuse=False)
            outputs = outcome.model.outputs(patients)
            tested.add(outcome, rows, outputs, unusual(outcome.model.references, patients))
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
        "prior": start and start.digest,
        "fusion": score(cohort.labels, tested.fused, study.classes),
        "modalities": {
            name: score(cohort.labels, probabilities, study.classes)
            for name, probabilities in tested.own_models()
        },
        "sets": figures[ALL_NAME]["sets"],
        "combinations": {name: without_curves(found) for name, found in figures.items()},
        "losses": losses(cohort.labels, tested.fused, tested.without),
        **tested.by_group(about, cohort.patients, predictions.modalities.tolist()),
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
        replace(first.assessment, figures=figures, sites={}),
        needs=deployment_needs(study, roster),
        maps=logit_maps(tested.outputs, tested.fused, cohort.labels, study.classes),
        losses=evaluation.metrics["losses"],
        evaluation=evaluation.metrics,
    )
