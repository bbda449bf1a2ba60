"""A small private study on TCGA-BRCA: 250 patients dealt to three sites, scored on the others.

Each draw is one whole training through the sites' gates.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._cohort import cohort_parser
from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.assessment.calibration import ALL_NAME
from mmsub.assessment.distance import unusual
from mmsub.assessment.histograms import set_counts, sets_of
from mmsub.assessment.metrics import score
from mmsub.data.cohort import Cohort
from mmsub.data.loading import read_cohort
from mmsub.jobs.train.prior import Prior, as_prior
from mmsub.jobs.train.stages import Outcome, train
from mmsub.privacy.accounting import gaussian_epsilon, gaussian_mu
from mmsub.study import Study, load_study
from mmsub.trained.calls import make_calls
from mmsub.trained.model_folder import FusedModel
from mmsub_simulation.hospitals import federate, open_gates
from mmsub_simulation.outer_folds import outer_folds

_PUBLIC_PATIENTS, _SITES = 100, 3
_ER = "er_status = Positive"


def _draw(cohort: Cohort, seed: int, *sizes: int) -> list[Cohort]:
    """Cohorts of these sizes and then the rest, each dealt to three sites."""
    place = np.random.default_rng(seed).permutation(len(cohort))
    dealt = replace(cohort, sites=[f"site{number % _SITES}" for number in place])
    part = np.searchsorted(np.cumsum(sizes), place, side="right")
    return [dealt.select(part == number) for number in range(len(sizes) + 1)]


def _train(study: Study, cohort: Cohort, prior: Prior | None = None) -> Outcome:
    return federate(open_gates(study, cohort, prior=prior), partial(train, prior=prior))


def _calls(model: FusedModel, tested: Cohort) -> tuple[Floats, Mask, Mask]:
    calls = make_calls(model, model.outputs(tested), unusual(model.references, tested))
    return calls.probabilities, calls.sets, calls.uncertain


def _figures(model: FusedModel, tested: Cohort) -> dict[str, float]:
    return _scored(model.study, tested.labels, *_calls(model, tested))


def _scored(
    study: Study, labels: Integers, probabilities: Floats, members: Mask, uncertain: Mask
) -> dict[str, float]:
    found = score(labels, probabilities, study.classes)
    sets = sets_of(set_counts(labels, members, uncertain), study.classes)
    return {
        **{name: found[name] for name in ("accuracy", "macro_auc", "calibration_error")},
        **{name: sets[name] for name in ("uncertain", "coverage")},
        **{f"covered {label}": share for label, share in sets["class_coverage"].items()},
    }


def _small(study: Study, cohort: Cohort, seed: int, patients: int) -> dict[str, float]:
    known, tested = _draw(cohort, seed, patients)
    outcome = _train(study, known)
    found, reported = _figures(outcome.model, tested), outcome.record["metrics"][ALL_NAME]
    low, high = reported["intervals"]["accuracy"]
    return found | {
        "reported": reported["accuracy"],
        "reach": (high - low) / 2,
        "holds": low <= found["accuracy"] <= high,
        "rounds": outcome.record["rounds"],
    }


def _exact(study: Study, cohort: Cohort, seed: int, patients: int) -> dict[str, float]:
    known, tested = _draw(cohort, seed, patients)
    return _figures(_without_noise(study, known), tested)


def _without_noise(study: Study, cohort: Cohort) -> FusedModel:
    return _train(load_study(study, {"privacy.epsilon": None}), replace(cohort, sites=None)).model


def _with_prior(study: Study, cohort: Cohort, seed: int, patients: int) -> dict[str, float]:
    known, public, tested = _draw(cohort, seed, patients, _PUBLIC_PATIENTS)
    prior = _without_noise(study, public)
    found = _figures(_train(study, known, as_prior(prior, study)).model, tested)
    alone = _figures(prior, tested)["macro_auc"]
    return found | {"prior_alone": alone, "gain": found["macro_auc"] - alone}


def _two_classes(study: Study, cohort: Cohort, seed: int, patients: int) -> dict[str, float]:
    """The oestrogen receptor's status, from copy number and slides."""
    clinical, labels = cohort.inputs["clinical"], np.full(len(cohort), -1)
    status = clinical.features[:, clinical.feature_names.index(_ER)]
    labels[cohort.rows["clinical"]] = np.nan_to_num(status, nan=-1)
    sections = {name: study.modalities[name] for name in ("cnv", "image")}
    task = load_study({"classes": ["ER-", "ER+"], "modalities": sections, "privacy": study.privacy})
    return _small(
        task, replace(cohort, labels=labels).select(labels >= 0, sections), seed, patients
    )


def _whole(study: Study, cohort: Cohort, seed: int, patients: int) -> dict[str, float]:
    """All patients, 10-fold. One site stands for the hospitals, with all of their noise."""
    hospitals, privacy = len(set(cohort.sites or ())), study.privacy
    mu = gaussian_mu(privacy.epsilon or 0, privacy.delta) * (1 - 1 / hospitals) ** 0.5
    study = load_study(study, {"privacy.epsilon": gaussian_epsilon(mu, privacy.delta)})
    cohort = replace(cohort, sites=None)
    fold_of = outer_folds(cohort, folds=10, by="patient", seed=seed)
    folds = [fold_of == fold for fold in range(10)]
    calls = [_calls(_train(study, cohort.select(~own)).model, cohort.select(own)) for own in folds]
    labels = np.concatenate([cohort.labels[own] for own in folds])
    return _scored(study, labels, *map(np.concatenate, zip(*calls, strict=True)))


CASES: dict[str, Callable[[Study, Cohort, int, int], dict[str, float]]] = {
    "small": _small,
    "exact": _exact,
    "prior": _with_prior,
    "two_classes": _two_classes,
    "whole": _whole,
}


def run(arguments: list[str]) -> dict[str, Any]:
    parser = cohort_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1001, 1011))
    parser.add_argument("--patients", type=int, default=250)
    parser.add_argument("--epsilon", type=float, default=8)
    options = parser.parse_args(arguments)
    study = load_study("tcga_brca", {"privacy.epsilon": options.epsilon})
    cohort = read_cohort(study, options.cohort / "data.yaml", for_training=True)
    results: dict[str, Any] = {}
    for case in options.cases:
        draws = [CASES[case](study, cohort, seed, options.patients) for seed in options.seeds]
        runs = pd.DataFrame(draws, index=options.seeds).astype(float)
        print(case, runs.round(3).to_string(), sep="\n", flush=True)
        results[case] = runs.mean().round(4).to_dict()
    return results
