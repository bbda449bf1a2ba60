"""The problem that mmsub solved, as arrays for its peers, and the search for their settings."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks._study_site import train_locally
from mmsub._util.arrays import Arrays, Floats, Integers
from mmsub.assessment.metrics import score
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.learning.scaling import prepare
from mmsub.trained.model_folder import FusedModel
from mmsub_simulation.hospitals import split_into_sites

_STEPS, _RATES, _MOST_ROUNDS = (1, 3, 10), (0.25, 0.5, 1, 2, 4), 100


def _splits(model: FusedModel) -> Integers:
    return np.cumsum([len(fitted["weights"]) for fitted in model.modalities.values()])[:-1]


def auc_with(model: FusedModel, test: Cohort, weights: Floats) -> float:
    """The macro-AUC of the model with these weights in place of its modalities' own."""
    parts = zip(model.modalities.items(), np.split(weights, _splits(model)), strict=True)
    changed = {n: ArrayBundle({**own.arrays, "weights": w}, own.meta) for (n, own), w in parts}
    outputs = replace(model, modalities=changed).outputs(test)
    return score(test.labels, model.probabilities(outputs), model.study.classes)["macro_auc"]


def first_weights(model: FusedModel) -> Floats:
    """Zeros, with intercepts that give the classes' shares."""
    fitted = model.modalities.values()
    return np.vstack([np.vstack([0 * own["weights"][1:], own["log_prior"]]) for own in fitted])


def site_problems(model: FusedModel, training: Cohort) -> list[Arrays]:
    """What `train_locally` takes. The pooled curvatures give each modality a step of its own."""
    pooled, fitted = _arrays(model, training), list(model.modalities.values())
    ridges = np.array([own.meta["penalty"] for own in fitted]) / len(training)
    norms = np.array([np.linalg.norm(pooled[f"design{n}"], 2) for n in range(len(fitted))])
    curvatures = norms**2 / len(training) / len(model.study.classes) + ridges
    shared = {"splits": _splits(model), "ridges": ridges, "curvatures": curvatures}
    return [_arrays(model, own) | shared for own in split_into_sites(training).values()]


def _arrays(model: FusedModel, cohort: Cohort) -> Arrays:
    arrays, classes = {"patients": np.array(len(cohort))}, np.eye(len(model.study.classes))
    for number, (name, fitted) in enumerate(model.modalities.items()):
        held = cohort.inputs.get(name)
        scores = prepare(fitted, held.features) if held else np.empty((0, len(fitted["kept"])))
        arrays[f"design{number}"] = np.column_stack([scores, np.ones(len(scores))])
        arrays[f"targets{number}"] = classes[cohort.labels[cohort.rows.get(name, [])]]
    return arrays


def tune(
    start: Floats,
    sites: Sequence[Arrays],
    is_enough: Callable[[Floats], bool],
    *,
    momenta: Sequence[float],
) -> dict[str, Any]:
    """The fewest rounds, and then the fewest local steps: a round costs far more than a step."""
    states = dict.fromkeys(itertools.product(_STEPS, _RATES, momenta), (start, 0 * start))
    patients = [site["patients"] for site in sites]
    for rounds in range(1, _MOST_ROUNDS + 1):
        for (steps, rate, momentum), (weights, velocity) in states.items():
            local = {"rate": rate, "steps": steps}
            replies = [train_locally(weights, site, **local) for site in sites]
            velocity = momentum * velocity + np.average(replies, 0, patients) - weights
            states[steps, rate, momentum] = (weights + velocity, velocity)
            if is_enough(weights + velocity):
                return {"sites": len(sites), "rounds": rounds, "momentum": momentum, "local": local}
    raise RuntimeError(f"FedAvg did not reach mmsub's macro-AUC in {_MOST_ROUNDS} rounds")
