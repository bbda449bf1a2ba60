"""One fold: its modality models are trained once, and every fusion is fitted on their outputs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from mmsub._util.arrays import Floats, Mask, softmax
from mmsub.data.cohort import HELD_OUT_FOLD, Cohort, inner_folds
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.terms import Terms
from mmsub.inputs import Inputs
from mmsub.jobs.train.plan import plan_privacy
from mmsub.jobs.train.stages import train
from mmsub.learning.base import Fusion, Model, compute_outputs, fusion_of
from mmsub.learning.training import Training, start_training
from mmsub.study import Study, load_study
from mmsub_server.federation import Federation
from mmsub_simulation.hospitals import federate, open_gates


def model_outputs(
    study: Study, cohort: Cohort, test: Mask, on_round: Callable[[str], None]
) -> ArrayBundle:
    """For each modality, every patient's logits and then representation, side by side.

    Test patients get those of the model that would ship, and held-out patients those that a fusion
    is fitted on. The others, whom no fusion sees, get zeros.
    """
    unfused = load_study(study, {"fusion": "simple_ensemble"})
    outcome = federate(open_gates(unfused, cohort.select(~test)), train, on_round=on_round)
    folds = inner_folds(cohort.patients, study)
    held = ~test & ((folds == HELD_OUT_FOLD) | (study.held_out_group == "all"))
    representing = load_study(study, {"fusion": "intermediate"})
    held_out = {name: model.held_out for name, model in outcome.models.items()}
    arrays: dict[str, Floats] = {}
    for chosen, models, own_folds in (
        (held, held_out, folds[held]),
        (test, outcome.model.modalities, None),
    ):
        outputs = compute_outputs(representing, models, cohort.select(chosen), folds=own_folds)
        for name, represented in outputs.representations.items():
            values = np.hstack([outputs.logits[:, outputs.modalities.index(name)], represented])
            blank = np.zeros((len(cohort), values.shape[1]), np.float32)
            arrays.setdefault(name, blank)[chosen] = values
    priors = {name: bundle["log_prior"].tolist() for name, bundle in held_out.items()}
    return ArrayBundle(arrays, {"log_priors": priors, "models": outcome.record["modalities"]})


class _Stored(Model):
    """Stands for a trained model, on inputs that are that model's outputs."""

    def train(self, modality: str, training: Training) -> NoReturn:
        raise TypeError("stored outputs cannot be trained")

    def logits(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Floats:
        return inputs.features[:, : len(study.classes)]

    def represent(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Floats:
        return inputs.features[:, len(study.classes) :]

    def check_held_out(self, held_out: ArrayBundle, modality: str, terms: Terms) -> None:
        terms.vouch(held_out)

    def most_rounds(self) -> int:
        return 0


class _StoredCrossFitted(_Stored):
    cross_fitted = True


def fused_probabilities(
    study: Study,
    cohort: Cohort,
    test: Mask,
    stored: ArrayBundle,
    *,
    fusion: Fusion,
    modalities: tuple[str, ...],
) -> ArrayBundle:
    """Fit `fusion` across the sites as if the study had only `modalities`, and test it."""
    stand_in = (_StoredCrossFitted if study.held_out_group == "all" else _Stored)(kind="stored")
    sections = {n: study.modalities[n].model_copy(update={"model": stand_in}) for n in modalities}
    study = study.model_copy(update={"modalities": sections, "fusion": fusion})
    inputs = {
        name: replace(cohort.inputs[name], features=stored[name][cohort.rows[name]], details=())
        for name in modalities
    }
    cohort = replace(cohort, inputs=inputs)
    present = cohort.present(modalities)
    models = {
        name: ArrayBundle({"log_prior": stored.meta["log_priors"][name]}) for name in modalities
    }
    reused = {name: model.digest for name, model in models.items()}
    gates = open_gates(study, cohort.select(~test & present.any(axis=1)), reused=reused)
    fitted = federate(gates, lambda federation: _fit_fusion(federation, models))

    probabilities = np.full((len(cohort), len(study.classes)), np.nan)
    complete = test & present.all(axis=1)
    if complete.any():
        outputs = compute_outputs(study, models, cohort.select(complete))
        probabilities[complete] = softmax(fusion.logits(fitted, outputs, study))
    return ArrayBundle({"probabilities": probabilities[test]})


def _fit_fusion(federation: Federation, models: Mapping[str, ArrayBundle]) -> ArrayBundle:
    study = federation.agreement.study
    training = start_training(federation, models, plan_privacy(study, ()))
    return federation.run("fusion", fusion_of(study).train(models, training))
