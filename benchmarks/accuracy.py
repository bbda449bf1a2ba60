"""The default study's held-out figures on TCGA-BRCA, 10-fold, as means over seeds."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._cohort import cohort_parser
from mmsub._util.arrays import softmax
from mmsub.assessment.metrics import score
from mmsub.data.loading import read_cohort
from mmsub.jobs.train.stages import train
from mmsub.settings import read_yaml
from mmsub.study import load_study
from mmsub_simulation.evaluation import evaluate
from mmsub_simulation.hospitals import federate, open_gates
from mmsub_simulation.outer_folds import outer_folds

_FEW_FIELDS = ("er_status", "pr_status", "her2_status", "age")


def _evaluated(data: Any, seed: int, **options: Any) -> dict[str, float]:
    metrics = evaluate("tcga_brca", data, seed=seed, **options).metrics
    parts = {"": metrics["fusion"]} | {f"{n}_": s for n, s in metrics["modalities"].items()}
    return {
        prefix + figure: scores[figure]
        for prefix, scores in parts.items()
        for figure in ("accuracy", "macro_auc")
    }


def _shuffled(cohort: Path, seed: int) -> dict[str, float]:
    data = read_yaml(cohort / "data.yaml")
    labels = pd.read_csv(cohort / data["labels"]["path"], sep="\t")
    column = data["labels"]["column"]
    labels[column] = np.random.default_rng(seed).permutation(labels[column])
    data["labels"]["path"] = labels
    data["modalities"] = {
        name: {key: cohort / path for key, path in source.items()}
        for name, source in data["modalities"].items()
    }
    return _evaluated(data, seed)


def _few_fields(cohort: Path, seed: int) -> dict[str, float]:
    """The clinical model given four fields, against one trained on those four."""
    study = load_study("tcga_brca", {"seed": seed})
    fields = study.modalities["clinical"].model_dump(mode="json")["fields"]
    four = {
        "modalities.clinical.fields": {name: fields[name] for name in _FEW_FIELDS},
        "modalities.clinical.contradictions": [],
    }
    figures = {}
    for name, overrides in (("all_fields_model", {}), ("four_fields_model", four)):
        patients = read_cohort(
            load_study(study, overrides), cohort / "data.yaml", for_training=True
        )
        patients = patients.select(patients.present(["clinical"])[:, 0], ["clinical"])
        section = load_study(study, overrides).modalities["clinical"]
        alone = load_study(study, {"modalities": {"clinical": section}})
        inputs = patients.inputs["clinical"]
        given = [feature.startswith(_FEW_FIELDS) for feature in inputs.feature_names]
        inputs = replace(inputs, features=np.where(given, inputs.features, np.nan))
        fold_of = outer_folds(patients, folds=10, by="patient", seed=seed)
        probabilities = np.zeros((len(patients), len(study.classes)))
        for test in (fold_of == fold for fold in range(10)):
            model = federate(open_gates(alone, patients.select(~test)), train).model
            tested = inputs.take(np.flatnonzero(test))
            probabilities[test] = softmax(
                section.model.logits(model.modalities["clinical"], tested, alone)
            )
        figures[f"{name}_accuracy"] = score(patients.labels, probabilities, study.classes)[
            "accuracy"
        ]
    return figures


CASES: dict[str, Callable[[Path, int], dict[str, float]]] = {
    "by_patient": lambda cohort, seed: _evaluated(cohort / "data.yaml", seed),
    "by_site": lambda cohort, seed: _evaluated(cohort / "data.yaml", seed, by="site"),
    "segments": lambda cohort, seed: _evaluated(cohort / "data_segments.yaml", seed),
    "segments_by_site": lambda cohort, seed: _evaluated(
        cohort / "data_segments.yaml", seed, by="site"
    ),
    "uneven": lambda cohort, seed: _evaluated(cohort / "data_uneven.yaml", seed),
    "few_fields": _few_fields,
    "shuffled": _shuffled,
}


def run(arguments: list[str]) -> dict[str, Any]:
    parser = cohort_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    options = parser.parse_args(arguments)
    results: dict[str, Any] = {}
    for case in options.cases:
        runs = pd.DataFrame([CASES[case](options.cohort, seed) for seed in options.seeds])
        print(case, runs.set_axis(options.seeds).round(4).to_string(), sep="\n", flush=True)
        results[case] = runs.mean().round(4).to_dict()
    return results
